"""Records the rows that reach EasyR1's actor, and each update's gradient. It changes nothing."""

import json
import os

import torch
import wrapt
from torch.distributed.fsdp import FullyShardedDataParallel


def append(name, value):
    with open(f"{os.environ['PROBE_DIR']}/{name}.jsonl", "a") as file:
        print(json.dumps(value), file=file)


def record_rows(function, actor, args, kwargs):
    data, rows = kwargs.get("data") or args[0], []
    for row in data.batch:
        width, kept = len(row["responses"]), row["attention_mask"].bool()
        described = {"prompt": row["input_ids"][:-width][kept[:-width]], "response": row["responses"][kept[-width:]]}
        described["positions"] = row["position_ids"][..., kept]
        if function.__name__ == "update_policy":
            described |= {"advantage": row["advantages"][0], "is_padding": ~row["response_mask"].bool().any()}
        rows.append({name: value.tolist() for name, value in described.items()})
    append(f"{function.__name__}-{actor.rank}", rows)
    return function(*args, **kwargs)


def record_gradient(function, actor, args, kwargs):
    with FullyShardedDataParallel.summon_full_params(actor.actor_module, with_grads=True, writeback=False):
        weights = actor.actor_module.parameters()
        gradient = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    if actor.rank == 0:
        append("gradients", gradient.tolist())
    return function()


def install(module):
    if os.environ.get("PROBE_UPDATES"):
        wrappers = {"compute_log_prob": record_rows, "update_policy": record_rows, "_optimizer_step": record_gradient}
        for name, wrapper in wrappers.items():
            wrapt.wrap_function_wrapper(module.DataParallelPPOActor, name, wrapper)
