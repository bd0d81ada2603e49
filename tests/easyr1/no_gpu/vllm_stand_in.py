"""vLLM's engine as EasyR1 calls it. It samples with transformers, or reads its responses from script.json."""

import json
import os
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace as Object

import torch


@dataclass
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    max_tokens: int = 16
    detokenize: bool = False
    logit_bias: dict | None = None


class LLM:
    def __init__(self, model, **_):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._tokenizer, script = AutoTokenizer.from_pretrained(model), Path(os.environ["PROBE_DIR"], "script.json")
        self._script = json.loads(script.read_text()) if script.exists() else None
        self._model = None if self._script else AutoModelForCausalLM.from_pretrained(model)
        runner = Object(model_runner=Object(model=self))
        self.llm_engine = Object(model_executor=Object(driver_worker=Object(worker=runner)))
        self.llm_engine.add_lora, self.llm_engine.list_loras = lambda request: None, list  # A script needs no adapter.
        torch.manual_seed(torch.distributed.get_rank())

    def load_weights(self, weights):
        weights = dict(weights)  # gathering them is a collective call
        if self._model is not None:
            self._model.load_state_dict(weights)

    def sleep(self, **_):
        pass

    wake_up = sleep

    def generate(self, prompts, sampling_params, **_):
        answer = self._read if self._script else self._sample
        answers = (answer(prompt["prompt_token_ids"], sampling_params) for prompt in prompts)
        return [Object(outputs=[Object(token_ids=ids) for ids in each]) for each in answers]

    def _read(self, prompt, settings):
        """Those of the first key that the prompt holds."""
        text = self._tokenizer.decode(prompt)
        responses = next(responses for key, responses in self._script.items() if key in text)[: settings.n]
        return [[*self._tokenizer.encode(response), self._tokenizer.eos_token_id] for response in responses]

    def _sample(self, prompt, settings):
        drawing = {"do_sample": True, "temperature": settings.temperature, "top_k": 0} if settings.temperature else {}
        rows = self._model.generate(torch.tensor([prompt] * settings.n), max_new_tokens=settings.max_tokens, **drawing)
        return rows[:, len(prompt) :].tolist()


def install():
    one_rank = Object(
        get_tensor_model_parallel_world_size=lambda: 1,
        get_tensor_model_parallel_rank=lambda: 0,
        get_tensor_model_parallel_group=lambda: Object(device_group=torch.distributed.new_subgroups(1)[0]),
    )
    modules = {
        "vllm": {"LLM": LLM, "SamplingParams": SamplingParams, "RequestOutput": Object},
        "vllm.distributed": {"parallel_state": one_rank},
        "vllm.lora.request": {"LoRARequest": Object},
        "verl.utils.vllm_utils": {"VLLMHijack": Object(hijack=lambda: None), "TensorLoRARequest": Object},
    }
    for name, contents in modules.items():
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(sys.modules[name]).update(contents)
