"""Loaded into verl's workers as `model.external_lib`. It records what reaches the engine, and changes nothing."""

import functools
import json
import os

import torch
from gathering import gather_gradients
from verl.workers.engine.base import BaseEngine
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

FIELDS = ("responses", "response_mask", "advantages", "old_log_probs", "ref_log_prob")
FIELDS += ("rollout_log_probs", "rollout_is_weights")


def append(name, value):
    with open(f"{os.environ['PROBE_DIR']}/{name}.jsonl", "a") as file:
        print(json.dumps(value), file=file)


def read_row(data, number):
    """Without the left and right padding that RayPPOTrainer's rows have."""
    row = {name: data[name][number].tolist() for name in ("prompts", *FIELDS) if name in data}
    if not data["prompts"].is_nested:
        mask, width = data["attention_mask"][number], len(row["prompts"])
        row = {name: values[: mask[width:].sum()] for name, values in row.items()}
        row["prompts"] = data["prompts"][number][mask[:width] == 1].tolist()
    row["is_padding"] = not data["loss_mask"][number].any()
    if "session_id" not in data:  # stock RayPPOTrainer, whose rows carry the step that made the sampler's weights
        return row | {"session": None, "step": int(data["global_steps"][number]) + 1}
    return row | {"session": int(data["session_id"][number]), "step": int(data["global_steps"][number])}


def record_rows(kind):
    original = getattr(BaseEngine, f"{kind}_batch")

    @functools.wraps(original)
    def recording(self, data, *args, **kwargs):
        rows = [read_row(data, number) for number in range(len(data))]
        self.spied_step = rows[0]["step"]
        append(f"{kind}-{torch.distributed.get_rank()}", rows)
        return original(self, data, *args, **kwargs)

    setattr(BaseEngine, f"{kind}_batch", recording)


def record_gradient(self, step=FSDPEngine.optimizer_step):
    """The first stage's are those of step 0."""
    gradients = [gradient.flatten() for gradient in gather_gradients(self.module).values()]
    if torch.distributed.get_rank() == 0:
        line = {"step": getattr(self, "spied_step", 0), "module": type(self.module).__name__}
        append("gradients", line | {"gradient": torch.cat(gradients).tolist()})
    return step(self)


record_rows("infer")
record_rows("train")
FSDPEngine.optimizer_step = record_gradient
