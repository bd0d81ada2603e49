"""`spy`, and a record of how often agent workers decode and process media, and of the copies that reach an update."""

import functools

import ray
import spy
from qwen_vl_utils import vision_process
from transformers import Qwen3VLProcessor
from verl.utils import tensordict_utils
from verl.workers.engine.base import BaseEngine

IS_AGENT_WORKER = ray.is_initialized() and "agent_loop" in (ray.get_runtime_context().get_actor_name() or "")


def record_calls(owner, name, describe):
    original = getattr(owner, name)

    @functools.wraps(original)
    def recording(*args, **kwargs):
        spy.append(name, describe(*args, **kwargs))
        return original(*args, **kwargs)

    setattr(owner, name, recording)


def count_copies(engine, data, *args, **kwargs):
    inputs = tensordict_utils.get(data, "multi_modal_inputs")
    pixels = [(value, int(value.sum())) for row in inputs for name, value in row.items() if name.startswith("pixel")]
    return {
        "rows": len(pixels),
        "copies": len({value.data_ptr() for value, _ in pixels}),
        "contents": len({total for _, total in pixels}),
    }


record_calls(BaseEngine, "train_batch", count_copies)
if IS_AGENT_WORKER:
    record_calls(vision_process, "fetch_image", lambda entry, **_: entry["image"])
    record_calls(vision_process, "fetch_video", lambda entry, **_: entry["video"])
    record_calls(Qwen3VLProcessor, "__call__", lambda *_, **__: 1)
