"""verl's training engine as the `Runner` on which our terms and guards run."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import ray
from tensordict import TensorDict
from verl.utils import tensordict_utils

from orarl.integrations.verl_plugin.switch import FSDP_ENGINES
from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.losses import LogitsLoss, UpdateLoss
from orarl.integrations.verl_plugin.worker.token_rows import (
    ONE_ROW_AT_A_TIME,
    copy_columns,
    find_device,
    make_batch,
    read_rows,
)
from orarl.models.passes.packing import TokenRow
from orarl.training.guards import SAVED_COLUMNS
from orarl.training.rows import Row
from orarl.training.runner import Batch, Loss, Runner


class EngineRunner(Runner):
    def __init__(self, engine: Any, optimizer_step: Callable[[], float | None]) -> None:
        """Make this once the engine has built its model and its optimizer."""
        self._engine, self.optimizer_step = engine, optimizer_step
        self.model_config, self.optimizer, self.device = engine.model_config.hf_config, engine.optimizer, find_device()
        self.group = engine.get_data_parallel_group()
        self.dp_rank, self.dp_size = engine.get_data_parallel_rank(), engine.get_data_parallel_size()
        self.is_fsdp = engine.engine_config.strategy in FSDP_ENGINES
        self.scales_loss = bool(getattr(engine, "scaler", None))

    def make_batch(
        self, rows: Sequence[Row], *, trains: bool, temperature: float = 1.0, spare: Sequence[TokenRow] = ()
    ) -> Batch:
        tokens = [row.tokens for row in rows]
        data = make_batch(tokens, self._engine, trains=trains, temperature=temperature, spare=spare)
        padding = [Row.padding(row) for row in read_rows(data)[len(rows) :]]
        return EngineBatch(self._engine, data, [*rows, *padding], trains)

    def read_media(self, media: Any) -> dict[str, Any]:
        return dict(ray.get(media))

    def watch_embeddings(self, hook: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
        return patches.WATCH_EMBEDDINGS.after_forward(self._engine.module.get_input_embeddings(), hook)

    def zero_grad(self) -> None:
        self._engine.optimizer_zero_grad()


class EngineBatch(Batch):
    def __init__(
        self, engine: Any, data: TensorDict, rows: list[Row], trains: bool, policy: UpdateLoss | None = None
    ) -> None:
        self._engine, self._data, self._trains, self._policy = engine, data, trains, policy
        self.rows, self.temperature = rows, data["temperature"]
        self.columns = {name: data[name] for name in SAVED_COLUMNS if name in data}

    def run(self, loss: Loss, one_row_at_a_time: bool = False) -> None:
        data = copy_columns(self._data)
        if one_row_at_a_time:
            options = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1, ONE_ROW_AT_A_TIME: True}
            tensordict_utils.assign_non_tensor(data, **options)
        function = LogitsLoss(loss, data, self.rows, self._policy)
        with contextlib.nullcontext() if self._trains else self._engine.eval_mode():
            self._engine.forward_backward_batch(data, function, forward_only=not self._trains)
