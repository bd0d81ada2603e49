"""Loaded into verl's workers as `model.external_lib`. It records what reaches the engine, and changes nothing."""

import functools
import json
import os

import torch
from verl.workers.engine.base import BaseEngine

FIELDS = ("prompts", "responses", "response_mask", "advantages", "old_log_probs", "ref_log_prob")
FIELDS += ("rollout_log_probs", "rollout_is_weights")


def record(kind):
    original = getattr(BaseEngine, f"{kind}_batch")

    @functools.wraps(original)
    def recording(self, data, *args, **kwargs):
        columns = {name: [row.tolist() for row in data[name].unbind()] for name in FIELDS if name in data}
        columns |= {"session": list(map(int, data["session_id"])), "step": list(map(int, data["global_steps"]))}
        columns["uid"] = list(data["uid"])
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        with open(f"{os.environ['PROBE_DIR']}/{kind}-{torch.distributed.get_rank()}.jsonl", "a") as file:
            print(json.dumps(rows), file=file)
        return original(self, data, *args, **kwargs)

    setattr(BaseEngine, f"{kind}_batch", recording)


record("infer")
record("train")
