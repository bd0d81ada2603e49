"""Loaded as `model.external_lib`, it records each update's learning rate, and how many teachers' weights are alive."""

import gc

import torch
from spy import append
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

TEACHER_WIDTH = 48


def record(self, step=FSDPEngine.optimizer_step):
    embeddings = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Embedding)]
    if torch.distributed.get_rank() == 0:
        teachers = sum(each.embedding_dim == TEACHER_WIDTH for each in embeddings)
        append("alive", {"teachers": teachers, "rate": self.optimizer.param_groups[0]["lr"]})
    return step(self)


FSDPEngine.optimizer_step = record
