"""The frozen teacher: verl's FSDP2 engine on the actor's ranks, stopped short of its logits.

A pass keeps the hidden states before the last layer. `Head` makes of them what each term needs, a chunk at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.device import get_device_id
from verl.workers.config import FSDPEngineConfig, HFModelConfig
from verl.workers.engine import EngineRegistry

from orarl.config import PREFIX, SpeedSettings
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.worker.fast_inputs import SharedPrompts, find_places
from orarl.integrations.verl_plugin.worker.self_check import Verdict, check_paths
from orarl.integrations.verl_plugin.worker.teacher_model import load_frozen, packs_rows
from orarl.integrations.verl_plugin.worker.token_rows import FILLER, ROW, make_batch, make_trial_batch, response_lengths
from orarl.integrations.verl_plugin.worker.towers import call_tower_once
from orarl.losses.head import Head
from orarl.models.passes.architectures import find_logit_changes, why_not_shared
from orarl.models.passes.packing import TokenRow
from orarl.teachers.vocabulary import compare_vocabularies


@dataclass(frozen=True, eq=False)
class Scores:
    """The teacher on one row's response, kept on the CPU."""

    log_probs: Tensor
    likeliest: Tensor
    hidden: Tensor | None  # (tokens, hidden size)


class Teacher:
    def __init__(self, config: HFModelConfig, actor: Any, temperature: float, offload: bool, shares: bool) -> None:
        """`actor` is the student's engine, whose precision, sharding and log-prob micro-batches the teacher takes."""
        self._tokens, self._temperature = compare_vocabularies(actor.model_config, config), temperature
        like = actor.engine_config
        same = "use_dynamic_bsz", "infer_max_token_len_per_gpu", "infer_micro_batch_size_per_gpu"
        settings = FSDPEngineConfig(
            strategy="fsdp2",
            forward_only=True,
            model_dtype=(like.mixed_precision or {}).get("param_dtype", "bf16"),
            use_torch_compile=False,
            use_remove_padding=packs_rows(config, actor.model_config),
            **{name: getattr(like, name) for name in (*same, "mixed_precision", "fsdp_size")},
        )
        self.engine = EngineRegistry.new(
            model_type="language_model",
            backend="fsdp2",
            model_config=config,
            engine_config=settings,
            optimizer_config=None,
            checkpoint_config=None,
        )
        shard = self.engine._build_fsdp_module

        def shard_or_offload(model: Any) -> Any:
            settings.forward_only = offload  # here it means only: keep the shards on the CPU, and fetch layer by layer
            sharded = shard(model)
            settings.forward_only = True
            return sharded

        self.engine._build_module = lambda: load_frozen(self.engine)
        self.engine._build_fsdp_module = shard_or_offload
        self.engine.use_remove_padding = settings.use_remove_padding
        self._shared = SharedPrompts(self.engine) if shares and why_not_shared(config.hf_config) is None else None
        call_tower_once(self.engine)
        self.engine._build_model_optimizer()
        self.engine.prepare_model_outputs = self._score_micro_batch
        self._last_layer().register_forward_pre_hook(self._take_hidden_states)

    def gather_head(self) -> Head:
        """The last layer, whole on this rank and in the student's ids. All ranks must call this."""
        columns = torch.tensor(self._tokens.columns(), device=get_device_id())
        layer, config = self._last_layer(), self.engine.model_config.hf_config

        def whole(shard: Any) -> Tensor:
            return shard.to(get_device_id()).full_tensor()[columns]

        bias = None if layer.bias is None else whole(layer.bias)
        return Head(whole(layer.weight), bias, *find_logit_changes(config), self._temperature)

    def score(self, rows: Sequence[TokenRow], head: Head, keep_hidden: bool, spare: Sequence[TokenRow]) -> list[Scores]:
        """All ranks must call this, with or without rows. `make_batch` explains `spare`."""
        readable, spare = ([self._readable(row) for row in each] for each in (rows, spare))
        return self._score(rows, make_batch(readable, self.engine, trains=False, spare=spare), head, keep_hidden)

    def check_sharing(self, rows: Sequence[TokenRow]) -> Verdict | None:
        """The self-check of its one fast path, if it has that. All ranks must call this, with the same rows."""
        if (shared := self._shared) is None or not shared.is_on:
            return None
        head, readable = self.gather_head(), [self._readable(row) for row in rows]

        def run(speed: SpeedSettings) -> list[Tensor]:
            shared.is_on = speed.shared_prompt
            batch = make_trial_batch(readable, self.engine, together=speed.shared_prompt)
            return [scores.log_probs for scores in self._score(rows, batch, head, keep_hidden=False)]

        verdict = check_paths("teacher", run, SpeedSettings().only("shared_prompt"), self.engine._autocast_dtype)
        shared.is_on = verdict.speed.shared_prompt
        return verdict

    def _score(self, rows: Sequence[TokenRow], batch: TensorDict, head: Head, keep_hidden: bool) -> list[Scores]:
        self._rows, self._head, self._keeps_hidden, self._is_checked = rows, head, keep_hidden, False
        self._scores: dict[int, Scores] = {}
        with self.engine.eval_mode():
            self.engine.forward_backward_batch(batch, None, forward_only=True)
        self.engine.module.reshard()
        del self._rows, self._head
        return [self._scores.pop(number) for number in range(len(rows))]

    def _last_layer(self) -> Any:
        return self.engine.module.get_output_embeddings()

    def _readable(self, row: TokenRow) -> TokenRow:
        tokens = self._tokens
        return replace(row, prompt=tokens.readable(row.prompt, True), response=tokens.readable(row.response, False))

    def _take_hidden_states(self, _: Any, inputs: tuple[Tensor]) -> Tensor:
        """Leave the model only its first position to make logits of."""
        self._hidden = inputs[0]
        return inputs[0][:, :1]

    def _score_micro_batch(self, output: Any, output_args: Any, micro_batch: TensorDict, **_: Any) -> dict[str, Tensor]:
        hidden = vars(self).pop("_hidden", None)
        if not self._is_checked:
            self._check_head(hidden, output.logits)
        hidden = hidden.flatten(end_dim=-2)[find_places(micro_batch, output_args)]
        each = hidden.split(response_lengths(micro_batch).tolist())
        for number, states in zip(micro_batch[ROW].tolist(), each, strict=True):
            if number != FILLER:
                log_probs, likeliest = self._head.score(states, self._rows[number].response.to(states.device))
                kept = states.cpu() if self._keeps_hidden else None
                self._scores[number] = Scores(log_probs.cpu(), likeliest.cpu(), kept)
        return {}

    def _check_head(self, hidden: Tensor | None, logits: Tensor) -> None:
        """Some architectures change their logits after the last layer. Refuse one whose way `Head` does not know."""
        self._is_checked = True
        if hidden is not None:
            ours = replace(self._head, temperature=1).logits(hidden[:, 0])
            theirs = logits[:, 0, self._tokens.columns()].to(ours)
            tolerance = (4 * torch.finfo(ours.dtype).eps + 1e-4) * theirs.nan_to_num(0, 0, 0).abs().max().item()
            if torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True):
                return
        raise OraRLError(
            f"{self.engine.model_config.architectures[0]} cannot be a teacher: its logits are not its last layer's, "
            f"scaled or soft-capped. Write its answers with `orarl teacher generate`, and set {PREFIX}.offline.path."
        )
