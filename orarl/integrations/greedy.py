"""A Hugging Face model's greedy answers, outside any trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from orarl.errors import OraRLError
from orarl.integrations.turns import encode_prompt, find_stop_ids


@dataclass(frozen=True)
class Answer:
    text: str
    finished: bool  # false where the limit cut it off


class GreedyModel:
    """It loads its tokenizer at once and its weights at the first answer, so that prompts can be checked between."""

    def __init__(
        self, path: str, template_options: Mapping[str, Any], max_tokens: int, trust_remote_code: bool
    ) -> None:
        self._path, self._options, self._max_tokens, self._trusts = (
            path,
            template_options,
            max_tokens,
            trust_remote_code,
        )
        self._tokenizer, self._config = self._load(AutoTokenizer), self._load(AutoConfig)
        self._model: Any = None

    def encode(self, messages: Any, where: str) -> list[int]:
        token_ids = encode_prompt(self._tokenizer, messages, self._options, where)
        context = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if context and len(token_ids) + self._max_tokens > context:
            raise OraRLError(
                f"{where}: its {len(token_ids)} tokens and --max-tokens {self._max_tokens} exceed the {context} that "
                "the teacher reads."
            )
        return token_ids

    @torch.inference_mode()
    def answer(self, prompts: Sequence[list[int]]) -> list[Answer]:
        if self._model is None:
            self._load_weights()
        width, device = max(map(len, prompts)), self._model.device
        tokens = torch.tensor([[min(self._stop_ids)] * (width - len(ids)) + ids for ids in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
        answers = []
        for row in self._model.generate(input_ids=tokens, attention_mask=mask)[:, width:].tolist():
            end = next((place for place, token in enumerate(row) if token in self._stop_ids), None)
            answers.append(
                Answer(self._tokenizer.decode(row[:end], clean_up_tokenization_spaces=False), end is not None)
            )
        return answers

    def _load_weights(self) -> None:
        placing = {"device_map": "auto", "dtype": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
        self._model = self._load(AutoModelForCausalLM, **placing)
        self._stop_ids = find_stop_ids(self._tokenizer, self._model.generation_config)
        if not self._stop_ids:
            raise OraRLError(f"{self._path} has no end-of-sequence token. Set its tokenizer's eos_token.")
        # Replaced whole: many models ship a repetition penalty, which would apply to greedy answers too.
        self._model.generation_config = GenerationConfig(
            max_new_tokens=self._max_tokens, eos_token_id=sorted(self._stop_ids), pad_token_id=min(self._stop_ids)
        )

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._path, trust_remote_code=self._trusts, **options)
        except (OSError, ValueError) as error:
            raise OraRLError(f"Cannot load the teacher {self._path}: {error}") from error
