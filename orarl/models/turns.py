"""How a model's turn starts, and which tokens end it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orarl.errors import OraRLError
from orarl.tasks.formats import END_THINK, THINK

_MARKER = "0123456789"


@dataclass(frozen=True)
class TurnEnd:
    token_id: int  # The model is trained to end its turn with this token.
    stop_ids: frozenset[int]  # Any of these stops the sampler.

    def encode(self, tokenizer: Any, response: str, is_finished: bool = True) -> list[int]:
        token_ids = list(tokenizer.encode(response, add_special_tokens=False))
        if is_finished and token_ids[-1:] != [self.token_id]:
            token_ids.append(self.token_id)
        return token_ids

    def comes_early(self, token_ids: Sequence[int]) -> bool:
        """Return whether the sampler would have stopped before the last of these tokens."""
        return not self.stop_ids.isdisjoint(token_ids[:-1])


def find_stop_ids(tokenizer: Any, generation_config: Any) -> frozenset[int]:
    """Return the tokenizer's end-of-sequence token and those of the generation config, as vLLM takes them."""
    configured = getattr(generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return frozenset(id_ for id_ in ids if id_ is not None)


def find_turn_end(tokenizer: Any, generation_config: Any) -> TurnEnd:
    """Find the stop token that the chat template closes an answer with.

    It need not be `eos_token`: Gemma ends turns with <end_of_turn>. A template's own token that would not stop the
    sampler does not count: a Qwen base model has a template with <|im_end|>, but stops at <|endoftext|>.
    """
    stop_ids = find_stop_ids(tokenizer, generation_config)
    if not stop_ids:
        raise OraRLError("The model has no end-of-sequence token to end an oracle with. Set its tokenizer's eos_token.")
    closing = []
    if len(stop_ids) > 1 and tokenizer.chat_template:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        after_answer = tokenizer.apply_chat_template(chat, tokenize=False).partition(_MARKER)[2]
        closing = tokenizer.encode(after_answer, add_special_tokens=False)
    candidates = [*closing, tokenizer.eos_token_id, *sorted(stop_ids)]
    return TurnEnd(next(id_ for id_ in candidates if id_ in stop_ids), stop_ids)


def starts_in_think_block(tokenizer: Any, template_options: Mapping[str, Any]) -> bool:
    """Return whether the chat template ends each prompt with <think>, as those of many reasoning models do."""
    if not tokenizer.chat_template:
        return False
    prompt = _render(tokenizer, [{"role": "user", "content": "?"}], template_options, "A prompt of one question")
    return prompt.rstrip().endswith(THINK)


def expects_end_of_think_block(tokenizer: Any, template_options: Mapping[str, Any]) -> bool:
    """Return whether a finished response shows </think> to a reward function, which gets no special tokens."""
    if not starts_in_think_block(tokenizer, template_options):
        return False
    tag = tokenizer.encode(END_THINK, add_special_tokens=False)
    return END_THINK in tokenizer.decode(tag, skip_special_tokens=True)


def encode_prompt(tokenizer: Any, messages: Any, template_options: Mapping[str, Any], where: str) -> list[int]:
    """Return the tokens after which the model answers `messages`. `where` names them in an error."""
    return list(tokenizer.encode(_render(tokenizer, messages, template_options, where), add_special_tokens=False))


def read_generation_config(model: str) -> Any:
    """Return the model's generation config, or None if it has none."""
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(model)
    except OSError:
        return None


def _render(tokenizer: Any, messages: Any, template_options: Mapping[str, Any], where: str) -> str:
    options = {**template_options, "add_generation_prompt": True, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template(list(messages), **options))
    except Exception as error:  # a template may raise anything
        raise OraRLError(f"{where}: the model's chat template cannot render this prompt. {error}") from error
