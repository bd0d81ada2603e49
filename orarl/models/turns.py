"""How a model's turn starts, and which tokens end it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orarl.errors import OraRLError
from orarl.tasks.formats import END_THINK, THINK

ANY_CHAT = ({"role": "user", "content": "?"},)  # A template ends every prompt alike, so this one shows how.
_MARKER = "0123456789"


@dataclass(frozen=True)
class TurnEnd:
    token_id: int  # The model is trained to end its turn with this token.
    stop_ids: frozenset[int]  # Any of these stops the sampler.
    follows_template: bool = True  # The chat template ends an answer with a stop token, as it does for a chat model.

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


def find_turn_end(tokenizer: Any, generation_config: Any, template_options: Mapping[str, Any] | None = None) -> TurnEnd:
    """Find the stop token that the chat template closes an answer with.

    It need not be `eos_token`: Gemma ends turns with <end_of_turn>, and GLM with the next role's marker. A template's
    own token that would not stop the sampler does not count: a Qwen base model has a template with <|im_end|>, but
    stops at <|endoftext|>.
    """
    stop_ids = find_stop_ids(tokenizer, generation_config)
    if not stop_ids:
        raise OraRLError("The model has no end-of-sequence token to end an oracle with. Set its tokenizer's eos_token.")
    chat = [*ANY_CHAT, {"role": "assistant", "content": _MARKER}]
    for messages in (chat, [*chat, *ANY_CHAT]) if has_template(tokenizer, template_options or {}) else ():
        after_answer = render_chat(tokenizer, messages, template_options or {}).partition(_MARKER)[2]
        for token_id in tokenizer.encode(after_answer, add_special_tokens=False):
            if token_id in stop_ids:
                return TurnEnd(token_id, stop_ids)
    own = tokenizer.eos_token_id
    return TurnEnd(min(stop_ids) if own is None else own, stop_ids, follows_template=False)


def has_template(tokenizer: Any, template_options: Mapping[str, Any]) -> bool:
    return bool(tokenizer.chat_template or template_options.get("chat_template"))


def load_tokenizer(model: str, runs_code: bool) -> Any:
    """Return the model's tokenizer, with its processor's chat template if it has one, since the hosts use that."""
    from transformers import AutoTokenizer, ProcessorMixin

    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=runs_code)
    with contextlib.suppress(OSError):  # Older versions raise this for a model without a processor.
        template = ProcessorMixin.get_processor_dict(model)[0].get("chat_template")
        tokenizer.chat_template = template if isinstance(template, str) else tokenizer.chat_template
    return tokenizer


def options_of_model(model: Any, template_options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the template of the model's processor, which the hosts use in place of the tokenizer's."""
    template = getattr(getattr(model, "processor", None), "chat_template", None)
    return {"chat_template": template, **template_options} if isinstance(template, str) else dict(template_options)


def expects_end_of_think_block(tokenizer: Any, template_options: Mapping[str, Any]) -> bool:
    """Return whether a finished response shows </think> to a reward function, which gets no special tokens."""
    if not has_template(tokenizer, template_options):
        return False
    if not render_prompt(tokenizer, ANY_CHAT, template_options, "A prompt of one question").rstrip().endswith(THINK):
        return False
    tag = tokenizer.encode(END_THINK, add_special_tokens=False)
    return END_THINK in tokenizer.decode(tag, skip_special_tokens=True)


def encode_prompt(tokenizer: Any, messages: Any, template_options: Mapping[str, Any], where: str) -> list[int]:
    """Return the tokens after which the model answers `messages`. `where` names them in an error."""
    return list(tokenizer.encode(render_prompt(tokenizer, messages, template_options, where), add_special_tokens=False))


def read_generation_config(model: str) -> Any:
    """Return the model's generation config, or None if it has none."""
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(model)
    except OSError:
        return None


def render_chat(tokenizer: Any, messages: Any, template_options: Mapping[str, Any]) -> str:
    """Return a finished chat as text, or empty text if the template can render only prompts."""
    options = {**template_options, "add_generation_prompt": False, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template(list(messages), **options))
    except Exception:  # a template may raise anything
        return ""


def render_prompt(tokenizer: Any, messages: Any, template_options: Mapping[str, Any], where: str) -> str:
    if not has_template(tokenizer, template_options):
        raise OraRLError(
            f"{where}: the model has no chat template, as is usual for a base model. Give it one: a command takes "
            "--chat-template FILE.jinja, and verl actor_rollout_ref.model.custom_chat_template."
        )
    options = {**template_options, "add_generation_prompt": True, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template(list(messages), **options))
    except Exception as error:  # a template may raise anything
        raise OraRLError(f"{where}: the model's chat template cannot render this prompt. {error}") from error
