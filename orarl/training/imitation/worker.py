"""The first stage on one rank: its updates, the starting weights, and the reference that RL gets from it."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orarl.losses.reductions import gather_objects
from orarl.teachers.scoring import Teacher
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.imitation import shards
from orarl.training.instructions import Instructions
from orarl.training.rows import Row
from orarl.training.runner import Loss, Runner, Values
from orarl.training.worker_step import WorkerStep, read_share

Context = contextlib.AbstractContextManager[Any]


class StageWorker:
    def __init__(
        self,
        runner: Runner,
        teacher: Teacher | None,
        *,
        actor: Any,
        reference: Any,
        scheduler: Any,
        training: Callable[[], Context],
    ) -> None:
        """`reference` is None without a KL term, and the `actor` itself under LoRA. `training` loads the actor."""
        self._runner, self._teacher, self._scheduler, self._training = runner, teacher, scheduler, training
        self._actor, self._reference = actor, reference
        self._start: shards.Shards = {}  # on the CPU, like the next
        self._reference_adapter: shards.Shards = {}

    def update(self, instructions: Instructions, number: int) -> dict[str, float]:
        """Make one update on the demonstrations, and return its metrics."""
        with self._training():
            metrics = WorkerStep(instructions, [], self._runner, self._teacher).imitate(number)
        rate = self._runner.optimizer.param_groups[0]["lr"] if instructions.rate is None else instructions.rate
        return metrics | {"actor/lr": rate}

    def free_teacher(self) -> None:
        if self._teacher is not None:
            self._teacher.free()
            gc.collect()
            torch.cuda.empty_cache()  # The sampler's memory is not torch's to reuse.

    def advance_schedule(self) -> None:
        self._scheduler.step()

    def measure(self, demonstrations: Sequence[EncodedDemonstration]) -> tuple[float, int]:
        """Return the summed negative log-likelihood of the demonstrations' own tokens, and their number."""
        runner, loss = self._runner, _Likelihood()
        rows, spare = read_share(demonstrations, runner)
        with self._training():
            runner.make_batch(rows, trains=False, spare=spare).run(loss)
        totals, counts = zip(*gather_objects((loss.total, loss.tokens), runner.group), strict=True)
        return sum(totals), sum(counts)

    def can_replace_reference(self) -> bool:
        fits = self._reference is None or shards.fits(self._trained(), self._reference)
        return all(gather_objects(fits))

    def keep_start(self) -> None:
        self._start = shards.copy_to_cpu(self._trained())

    def save_start(self, folder: Path) -> None:
        shards.save(self._start, folder)

    def load_start(self, folder: Path) -> None:
        self._start = shards.load(folder, self._actor)

    def restore_start(self) -> None:
        shards.write_into(self._actor, self._start)

    def begin_rl(self, replaces_reference: bool) -> bool:
        """Clear the optimizer, and perhaps make the actor as it stands the reference. Return whether there is one."""
        self._start = {}
        self._runner.optimizer.state.clear()
        if replaces_reference and self._reference is not None:
            self._set_reference(self._trained())
        return self._reference is not None

    def save_reference(self, folder: Path) -> None:
        shards.save(self._reference_adapter or shards.find_shards(self._reference), folder)

    def load_reference(self, folder: Path) -> None:
        self._set_reference(shards.load(folder, self._reference))

    def has_reference(self) -> bool:
        return self._reference is not None

    def as_reference(self, without_adapter: Callable[[], Context]) -> Context:
        """Make a LoRA actor the reference for the length of a `with` block. Its base weights never change."""
        return self._with_reference_adapter() if self._reference_adapter else without_adapter()

    @contextlib.contextmanager
    def _with_reference_adapter(self) -> Iterator[None]:
        own = {name: shard.clone() for name, shard in self._trained().items()}
        shards.write_into(self._actor, self._reference_adapter)
        try:
            yield
        finally:
            shards.write_into(self._actor, own)

    def _set_reference(self, weights: shards.Shards) -> None:
        if self._reference is self._actor:
            self._reference_adapter = shards.copy_to_cpu(weights)
        else:
            shards.write_into(self._reference, weights)

    def _trained(self) -> shards.Shards:
        return shards.find_shards(self._actor, only_trained=True)


class _Likelihood(Loss):
    def __init__(self) -> None:
        self.total, self.tokens = 0.0, 0

    def __call__(self, rows: Sequence[Row], values: Values) -> Tensor:
        own = values["log_probs"].cpu()[torch.cat([row.trained for row in rows])]
        self.total -= own.double().sum().item()
        self.tokens += len(own)
        return torch.zeros(())
