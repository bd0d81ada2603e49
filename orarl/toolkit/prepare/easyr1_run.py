"""Points a run on our tasks at prepared data, and first prepares any file of raw records that the run names."""

import logging
import os
from pathlib import Path
from typing import Any

from orarl.errors import NeedsSetting, OraRLError
from orarl.samples.host_layouts import ANNOTATION, EASYR1, PROBLEM, has_layout
from orarl.toolkit.prepare.outputs import Outputs, describe_manifest
from orarl.toolkit.prepare.run import prepare
from orarl.toolkit.prepare.sources import ALL_SPLITS, Mixture, Source

logger = logging.getLogger(__name__)

_PREPARE = f"`orarl data prepare --trainer {EASYR1}`"


def use_prepared_data(data: Any, task: str | None, run_folder: str) -> None:
    """Change `data`, which is that section of EasyR1's config, so that it reads prepared files."""
    root = Path(data.image_dir) if data.image_dir else None
    for key in ("train_files", "val_files"):
        path = Path(os.path.expanduser(getattr(data, key).removesuffix("@train"))).absolute()
        if not path.is_file():
            raise OraRLError(f"For orarl's tasks, data.{key} must be a file of records or from {_PREPARE}, not {path}.")
        if not has_layout(path):
            source = Source(path, task=task, media_root=root, split=ALL_SPLITS if key == "val_files" else None)
            path = _prepare(source, Path(run_folder, "orarl_data", f"{key.partition('_')[0]}.parquet"))
        setattr(data, key, str(path))
    if data.format_prompt is not None:
        logger.info("orarl: using data.format_prompt=null, because each task has its own instruction.")
    data.prompt_key, data.answer_key = PROBLEM, ANNOTATION
    data.image_key, data.video_key = "images", "videos"
    data.format_prompt = None


def _prepare(source: Source, out: Path) -> Path:
    outputs = Outputs.beside(out)
    try:
        manifest = prepare(Mixture((source,), trainer=EASYR1), outputs)
    except NeedsSetting as error:
        raise OraRLError(
            f"{error} Those are flags of {_PREPARE}, whose output can train. Here, --media-root is data.image_dir, and "
            "--task is worker.reward.reward_function_kwargs.task."
        ) from None
    logger.info("orarl: prepared %s.\n%s", source.input, "\n".join(describe_manifest(manifest, outputs)))
    return out
