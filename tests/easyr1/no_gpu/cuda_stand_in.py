"""Gives EasyR1 the CPU where it asks for CUDA, NCCL or FlashAttention. Its Ray workers and FSDP stay real."""

import importlib
import os

import torch
import wrapt
from tensordict import TensorDict
from torch.distributed import device_mesh

from orarl.models.media import prefer_pyav


def with_options(**options):
    return lambda function, _, args, kwargs: function(*args, **kwargs | options)


def install(_):
    answers = {"get_device_name": "cpu", "current_device": torch.device("cpu"), "mem_get_info": (0, 0)}
    answers |= {"max_memory_allocated": 0, "max_memory_reserved": 0, "get_rng_state": None, "set_rng_state": None}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    wrapt.wrap_function_wrapper(torch.distributed, "init_process_group", with_options(backend="gloo"))
    wrapt.wrap_function_wrapper(device_mesh, "init_device_mesh", lambda f, _, args, kwargs: f("cpu", **kwargs))
    TensorDict.cuda = lambda self, device: self
    wrapt.wrap_function_wrapper(torch, "tensor", on_the_cpu)
    wrapt.register_post_import_hook(load_on_the_cpu, "verl.workers.fsdp_workers")
    wrapt.register_post_import_hook(prefer_pyav, "qwen_vl_utils.vision_process")
    importlib.import_module("vllm_stand_in").install()


def on_the_cpu(function, _, args, kwargs):
    return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


def load_on_the_cpu(workers):
    attention = "sdpa"
    if os.environ.get("PROBE_PACKED"):
        attention = importlib.import_module("flash_stand_in").NAME
        wrapt.register_post_import_hook("flash_stand_in:install", "verl.workers.actor.dp_actor")
    for loader in (workers.AutoModelForCausalLM, workers.AutoModelForImageTextToText):
        options = with_options(attn_implementation=attention, device_map=None)
        wrapt.wrap_function_wrapper(loader, "from_pretrained", options)
