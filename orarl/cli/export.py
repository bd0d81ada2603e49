"""Runs `orarl export`."""

import argparse
import shlex

from orarl.cli.terminal import show
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.checkpoints import find_actor
from orarl.toolkit.export import export


def run_export(options: argparse.Namespace) -> int:
    actor = find_actor(options.run)
    if actor is None:
        raise OraRLError(
            f"{options.run} holds no checkpoint. Give the folder trainer.default_local_dir of a run whose "
            "trainer.save_freq is above 0, or one global_step_N in it."
        )
    dtype = export(actor, options.out, options.dtype, options.base, options.trust_remote_code)
    precision = str(dtype).removeprefix("torch.")
    serve = shlex.join(["vllm", "serve", str(options.out), "--dtype", precision])
    show([f"{options.out} holds the model of {actor}, in {precision}.", f"Serve it with: {serve}"])
    return 0
