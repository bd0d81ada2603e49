"""Gets answers from a Hugging Face model in this process."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from orarl.errors import OraRLError, import_extra
from orarl.models.loading import choose_loader, load_whole
from orarl.models.media import decode_media, has_media
from orarl.models.turns import encode_prompt, expects_end_of_think_block, find_stop_ids
from orarl.toolkit.generate.answers import Answer, Chat, Key, PromptRefused


class _Sampler:
    """Turns greedy decoding into sampling, by adding Gumbel noise to the logits.

    `generate` draws from one generator for the whole batch. Here each chat has its own, so its response depends on its
    seed alone, and not on the batch size or on where a command was interrupted.
    """

    def __init__(self, chats: Sequence[Chat], temperature: float) -> None:
        self._seeds = [chat.seed for chat in chats]
        self._temperature = temperature
        self._generators: list[torch.Generator] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._generators:  # Only now is the device of the logits known.
            self._generators = [torch.Generator(scores.device).manual_seed(seed) for seed in self._seeds]
        exponentials = torch.empty_like(scores)
        for row, generator in zip(exponentials, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores / self._temperature - exponentials.log()


@dataclass
class LocalModel:
    """The weights load only for the first answer, so that all prompts can be checked before that."""

    path: str  # the model's name or folder
    role: str  # `teacher` or `model`, for errors
    template_options: Mapping[str, Any]
    max_tokens: int
    trust_remote_code: bool
    skips_special_tokens: bool  # as verl does for a reward function
    temperature: float = 0  # At 0 the answers are greedy.
    precision: str | None = None  # Without one, a GPU computes in that of the weights, and a CPU in float32.
    load_weights: Callable[..., Any] | None = None  # for a checkpoint, of which `path` holds only the configs

    def check(self, chat: Chat) -> None:
        """Raise if the model cannot read the chat. A prompt with media is measured later, once they are decoded."""
        if not has_media(chat.messages):
            self._check_length(len(self._encode(chat)), chat.where)
        elif not hasattr(self._config, "vision_config") or not hasattr(self._processor, "image_processor"):
            raise OraRLError(f"{chat.where} has images or videos, but the {self.role} {self.path} reads only text.")

    @torch.inference_mode()
    def answer(self, chats: Sequence[Chat]) -> list[Answer]:
        inputs = self._process(chats) if any(has_media(chat.messages) for chat in chats) else self._pad(chats)
        model = self._model
        inputs = {key: x.to(model.device, model.dtype if x.is_floating_point() else None) for key, x in inputs.items()}
        width = inputs["input_ids"].shape[1]
        processors = [_Sampler(chats, self.temperature)] if self.temperature else []
        outputs = model.generate(**inputs, logits_processor=processors)
        return [self._decode(tokens) for tokens in outputs[:, width:].tolist()]

    def stream(self, waiting: deque[tuple[Key, Chat]], size: int) -> Iterator[tuple[Key, Answer | PromptRefused]]:
        while waiting:
            batch = [waiting.popleft() for _ in range(min(size, len(waiting)))]
            outcomes = self._answer_or_refuse([chat for _, chat in batch])
            yield from zip((key for key, _ in batch), outcomes, strict=True)

    def opens_think_block(self) -> bool:
        return expects_end_of_think_block(self._tokenizer, self.template_options)

    def _answer_or_refuse(self, chats: Sequence[Chat]) -> Sequence[Answer | PromptRefused]:
        try:
            return self.answer(chats)
        except PromptRefused as refusal:  # A prompt is too long with its media, so each is tried alone.
            if len(chats) == 1:
                return [refusal]
            return [self._answer_or_refuse([chat])[0] for chat in chats]

    def _decode(self, tokens: list[int]) -> Answer:
        stop_ids = self._model.generation_config.eos_token_id
        end = next((place for place, token in enumerate(tokens) if token in stop_ids), None)
        options = {"clean_up_tokenization_spaces": False, "skip_special_tokens": self.skips_special_tokens}
        return Answer(self._tokenizer.decode(tokens[:end], **options), finished=end is not None)

    def _encode(self, chat: Chat) -> list[int]:
        return encode_prompt(self._tokenizer, chat.messages, self.template_options, chat.where)

    def _pad(self, chats: Sequence[Chat]) -> dict[str, torch.Tensor]:
        prompts = [self._encode(chat) for chat in chats]
        padding = self._model.generation_config.pad_token_id
        width = max(map(len, prompts))
        return {
            "input_ids": torch.tensor([[padding] * (width - len(ids)) + ids for ids in prompts]),
            "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]),
        }

    def _process(self, chats: Sequence[Chat]) -> dict[str, torch.Tensor]:
        """Decode the chats' images and videos, and return the processor's batch, padded on the left."""
        processor = self._processor
        patch_size = getattr(processor.image_processor, "patch_size", 14)
        decoded = [decode_media(chat.messages, patch_size, chat.where) for chat in chats]
        images = [chat_images for chat_images, _ in decoded]
        if hasattr(processor.image_processor, "merge_size"):  # Qwen's processors take one flat list.
            images = [image for chat_images in images for image in chat_images]
        media: dict[str, Any] = {"images": images} if any(images) else {}
        if videos := [video for _, chat_videos in decoded for video in chat_videos]:
            frames, metadata = map(list, zip(*videos, strict=True))
            media |= {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
        options = {**self.template_options, "add_generation_prompt": True, "tokenize": False}
        texts = [processor.apply_chat_template(list(chat.messages), **options) for chat in chats]
        padding = {"padding": True, "padding_side": "left", "add_special_tokens": False, "return_tensors": "pt"}
        inputs = processor(text=texts, **media, **padding)
        for chat, length in zip(chats, inputs["attention_mask"].sum(1).tolist(), strict=True):
            self._check_length(length, chat.where)
        return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}

    def _check_length(self, tokens: int, where: str) -> None:
        context = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if context and tokens + self.max_tokens > context:
            raise PromptRefused(
                f"{where}: its {tokens} tokens and --max-tokens {self.max_tokens} exceed the {context} that the "
                f"{self.role} reads."
            )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    @functools.cached_property
    def _config(self) -> Any:
        return self._load("AutoConfig")

    @functools.cached_property
    def _processor(self) -> Any:
        return self._load("AutoProcessor")

    @functools.cached_property
    def _model(self) -> Any:
        has_gpu = torch.cuda.is_available()
        placing: dict[str, Any] = {"device_map": "auto"} if has_gpu else {}
        if self.precision or not has_gpu:
            placing["dtype"] = getattr(torch, self.precision or "float32")
        load = self.load_weights or functools.partial(load_whole, choose_loader(self._config), self.path)
        model = self._load_with(load, **placing)
        if hasattr(model, "get_base_model"):  # peft's layers work without its wrapper.
            model = model.get_base_model()
        adapter = os.path.join(self.path, "lora_adapter")  # This is where verl's merger leaves it.
        if os.path.isdir(adapter):
            model.load_adapter(adapter)
        stop_ids = find_stop_ids(self._tokenizer, model.generation_config)
        if not stop_ids:
            raise OraRLError(f"{self.path} has no end-of-sequence token. Set its tokenizer's eos_token.")
        # The whole config is replaced, because many ship a repetition penalty that would apply to greedy answers too.
        model.generation_config = type(model.generation_config)(
            max_new_tokens=self.max_tokens, eos_token_id=sorted(stop_ids), pad_token_id=min(stop_ids)
        )
        return model

    def _load(self, kind: str) -> Any:
        loader = getattr(import_extra("transformers", "verl", f"Running a {self.role}"), kind)
        return self._load_with(functools.partial(loader.from_pretrained, self.path))

    def _load_with(self, load: Callable[..., Any], **options: Any) -> Any:
        try:
            return load(trust_remote_code=self.trust_remote_code, **options)
        except (OSError, ValueError) as error:
            raise OraRLError(f"Cannot load the {self.role} {self.path}: {error}") from error
