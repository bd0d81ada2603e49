"""EasyR1's passes over micro-batches of whole groups, in which each prompt is computed once."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from verl.protocol import DataProto, batch_collate
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.actor import dp_actor

from orarl.config import SpeedSettings
from orarl.integrations.easyr1 import patches
from orarl.integrations.easyr1.rows import Inputs, pad_rows, read_rows, reshard, response_mask, split
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.micro_batches import estimate_footprint, tokens_of_micro_batch
from orarl.models.passes.packing import TokenRow, find_firsts
from orarl.models.passes.sharing import Limit, SharedPrompts, pass_videos_as_images
from orarl.training.self_check import ROWS, check_paths, choose_rows


class SharedPasses(SharedPrompts):
    """The shared prompt of one model. Outside `passing`, the model is as EasyR1 made it."""

    def __init__(self, name: str, module: Any, config: Any, self_check: bool) -> None:
        """`config` is the model's section of EasyR1's config, and `name` is for the log."""
        super().__init__(module, None, torch.cuda.current_device())
        self._name, self._module, self._config = name, module, config
        self._is_sound, self._awaits_check = True, self_check
        self.attention.switch(False)

    @contextlib.contextmanager
    def passing(self, actor: dp_actor.DataParallelPPOActor, data: DataProto, trains: bool) -> Iterator[None]:
        """Make `actor` cut this batch into whole groups, and share their prompts. All ranks call this."""
        if self._awaits_check:
            self._awaits_check = False
            self._check(actor, read_rows({**data.batch, **data.non_tensor_batch}))
        if not self._is_sound:
            yield
            return
        has_full_rows = actor.config.dynamic_batching or not actor.config.padding_free
        prepare = functools.partial(self._prepare, trains=trains, has_full_rows=has_full_rows)
        with (
            patches.MICRO_BATCH_SIZES.during(actor.config, dynamic_batching=True),
            patches.WHOLE_GROUPS.during(dp_actor, prepare_dynamic_batch=prepare),
            self._switched_on(),
        ):
            yield

    def logits(self, inputs: Inputs, temperature: float) -> Tensor:
        """Return the logits that predict a micro-batch's response tokens, with the rows laid end to end."""
        arguments, places = self.lay_out(read_rows(inputs), _join_media)
        arguments = pass_videos_as_images(arguments, self._module.config)
        with patches.MODEL_HOOKS.before_forward(self._module.get_output_embeddings(), lambda _, x: x[0][:, places]):
            return self._module(**arguments, use_cache=False).logits[0].div_(temperature)

    def log_probs(self, inputs: Inputs, temperature: float) -> Tensor:
        """Return a micro-batch's log-probs, padded as EasyR1's are."""
        mask = response_mask(inputs)
        values, _ = token_log_probs(self.logits(inputs, temperature)[None], inputs["responses"][mask][None])
        return values.new_zeros(mask.shape).masked_scatter(mask, values[0])

    @contextlib.contextmanager
    def _switched_on(self) -> Iterator[None]:
        self.attention.switch(True)
        try:
            yield
        finally:
            self.attention.switch(False)

    def _prepare(
        self, data: DataProto, max_token_len: int, *, trains: bool, has_full_rows: bool
    ) -> tuple[list[DataProto], list[list[int]]]:
        """Stand in for EasyR1's dynamic batching, whose budget is a number of rows of the full length."""
        rows, width = read_rows({**data.batch, **data.non_tensor_batch}), data.batch["input_ids"].shape[1]

        def budget_of(size: int) -> int:
            return size * width if has_full_rows else tokens_of_micro_batch(rows, size)

        is_checkpointed = self._module.is_gradient_checkpointing
        footprint = estimate_footprint(self._module.config, trains=trains, is_checkpointed=is_checkpointed)
        key = f"worker.actor.micro_batch_size_per_device_for_{'update' if trains else 'experience'}"
        batches = self.plan(rows, Limit(key, max_token_len // width, budget_of), footprint)
        return [data[numbers] for numbers in batches], batches

    @torch.no_grad()
    def _check(self, actor: dp_actor.DataParallelPPOActor, rows: Sequence[TokenRow]) -> None:
        """Compare the two paths on each rank's longest group. Every rank makes the same number of passes."""
        firsts = find_firsts(rows)
        longest = max(firsts, key=lambda first: len(rows[first.prompt].prompt)).prompt
        chosen = choose_rows([row for row, first in zip(rows, firsts, strict=True) if first.prompt == longest])
        data = pad_rows(list(itertools.islice(itertools.cycle(chosen), ROWS)), self._module.config)

        def run(speed: SpeedSettings) -> list[Tensor]:
            if not speed.shared_prompt:
                plain = functools.partial(dp_actor.DataParallelPPOActor._forward_micro_batch, actor)
                return [plain(inputs, 1.0)[response_mask(inputs)] for inputs in split(data, 1)]
            [inputs] = split(data, ROWS)
            with self._switched_on():
                return list(map(torch.masked_select, self.log_probs(inputs, 1.0), response_mask(inputs)))

        precision = PrecisionType.to_dtype(self._config.fsdp.mp_param_dtype)
        verdict = check_paths(self._name, run, SpeedSettings().only("shared_prompt"), precision, rows[0].prompt.device)
        reshard(self._module)
        self._is_sound = verdict.speed.shared_prompt
        if not dist.get_rank():
            verdict.log()


def _join_media(media: list[dict[str, Any]]) -> dict[str, Tensor]:
    return {name: torch.cat(values) for name, values in batch_collate(media).items()}


class SharingActor(dp_actor.DataParallelPPOActor):
    """EasyR1's actor or reference, whose log-prob passes share their prompts if it is given `shared`."""

    shared: SharedPasses | None = None

    def compute_log_prob(self, data: DataProto) -> Tensor:
        with contextlib.nullcontext() if self.shared is None else self.shared.passing(self, data, trains=False):
            return super().compute_log_prob(data=data)

    def _forward_micro_batch(self, micro_batch: Inputs, temperature: float) -> Tensor:
        if self.shared is not None and self.shared.attention.is_on:
            return self.shared.log_probs(micro_batch, temperature)
        return super()._forward_micro_batch(micro_batch, temperature)
