"""The objective as named terms. An update makes one pass over the kept rows, and one over its demonstrations.

Each term is a mean over the tokens of the whole update. A micro-batch adds the sum over its own tokens, divided by the
update's count and multiplied by the number of ranks, because the host averages the ranks' gradients. The gradient
therefore depends on neither the padding, the ranks nor the micro-batches.
"""

import abc
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from orarl.config import Objective
from orarl.losses.anchor import Head, token_kl
from orarl.losses.opd import ClippedRatio, opd_token_losses, share_chunks
from orarl.losses.reductions import distributed_masked_mean, gather_objects
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.response_head import Reader
from orarl.training.rows import Row
from orarl.training.runner import Batch, Loss, Runner, Values

Clip = Callable[[Tensor], ClippedRatio]  # gives PPO's ratio against these old log-probs, with the host's bounds


class Terms(Loss):
    names: list[str]  # the terms that are on, which are the same on every rank

    def __init__(self, batch: Batch, runner: Runner) -> None:
        self.batch, self._runner = batch, runner
        self.total: Tensor | float = 0.0  # the loss of this rank's micro-batches so far
        self._means: dict[str, list[tuple[Tensor | float, int]]] = defaultdict(list)  # each with its token count
        trained = sum(int(row.trained.sum()) for row in batch.rows)
        judged = sum(int((row.trained & row.sampled & (row.gaps == 0)).sum()) for row in batch.rows)
        counts = torch.tensor([trained, judged], device=runner.device)
        dist.all_reduce(counts, group=runner.group)
        self._trained_tokens, self._judged_tokens = counts.tolist()

    def __call__(self, rows: Sequence[Row], values: Values) -> Tensor:
        loss = sum(self.compute(rows, values).values(), torch.zeros(()))
        self.total = self.total + loss.detach()
        return loss

    @abc.abstractmethod
    def compute(self, rows: Sequence[Row], values: Values) -> dict[str, Tensor]:
        """Return one micro-batch's share of each weighted term."""

    def reduce_metrics(self) -> dict[str, float]:
        """Return each metric's mean over the tokens of all ranks. All ranks call this."""
        everyone = gather_objects(list(self._means), self._runner.group)
        return {name: self._pool(self._means[name]) for name in sorted(set().union(*everyone))}

    def _share(self, losses: Tensor, weight: float, tokens: int) -> Tensor:
        return losses.sum() * (weight * self._runner.dp_size / max(tokens, 1))

    def _record(self, name: str, values: Tensor) -> None:
        if len(values):
            self._means[name].append((values.detach().mean(), len(values)))

    def _pool(self, means: Sequence[tuple[Tensor | float, int]]) -> float:
        pairs = torch.tensor([[float(mean), count] for mean, count in means], dtype=torch.float64).reshape(-1, 2)
        return distributed_masked_mean(*pairs.to(self._runner.device).unbind(1), group=self._runner.group).item()


class RolloutTerms(Terms):
    """The terms on a step's kept rows: the host's own loss (`policy`), `opd` and `anchor`."""

    def __init__(
        self, batch: Batch, runner: Runner, objective: Objective, head: Head | None, clip: Clip | None
    ) -> None:
        """`head` is the teacher's last layer. `clip` is None if the student cannot have moved since it sampled."""
        super().__init__(batch, runner)
        self._objective, self._head, self._clip = objective, head, clip
        weights = {"policy": 1, "opd": objective.opd.weight, "anchor": objective.anchor.weight}
        self.names = [name for name, weight in weights.items() if weight]
        self.reads_logits = "anchor" in self.names

    def reader(self, rows: Sequence[Row]) -> Reader:
        head, reverse = self._head, self._objective.anchor.reverse
        assert head is not None
        hidden = _from_teacher(rows, "hidden", head.weight.new_zeros(head.weight.shape[1]))

        def read(logits: Tensor, part: slice) -> Values:
            places = torch.arange(len(logits), device=logits.device)
            return {"anchor": token_kl(logits, places, lambda piece: head.logits(hidden[part][piece]), reverse)}

        return read

    def compute(self, rows: Sequence[Row], values: Values) -> dict[str, Tensor]:
        trained = values["response_mask"].bool()  # rollout correction may have rejected tokens during this pass
        sampled = trained & torch.cat([row.sampled for row in rows]).to(trained.device)
        log_ratio = (values["log_probs"].detach() - values["old_log_probs"])[sampled].float()
        self._record("guards/approx_kl", log_ratio.expm1() - log_ratio)

        terms = {"policy": values["policy"]}
        if "opd" in self.names:
            losses = self._opd_losses(rows, values, sampled & (torch.cat([row.gaps for row in rows]) == 0).to(sampled))
            terms["opd"] = self._share(losses, self._objective.opd.weight, self._judged_tokens)
        if "anchor" in self.names:
            kl = values["anchor"][trained]
            terms["anchor"] = self._share(kl, self._objective.anchor.weight, self._trained_tokens)
            self._record("anchor/kl", kl)
        return terms

    def reduce_metrics(self) -> dict[str, float]:
        metrics = super().reduce_metrics()
        if "opd/advantage_std" in metrics:
            # The variance over the update is that within the micro-batches plus that between their means.
            parts = zip(self._means["opd/advantage_std"], self._means["opd/advantage_mean"], strict=True)
            mean = metrics["opd/advantage_mean"]
            variances = [(std**2 + (own_mean - mean) ** 2, count) for (std, count), (own_mean, _) in parts]
            metrics["opd/advantage_std"] = self._pool(variances) ** 0.5
            metrics["opd/tokens"] = float(self._judged_tokens)
        return metrics

    def _opd_losses(self, rows: Sequence[Row], values: Values, sampled: Tensor) -> Tensor:
        student = values["log_probs"][sampled].float()
        if not len(student):
            return student  # its sum is a 0 that still has a gradient
        teacher = _from_teacher(rows, "log_probs", student.new_zeros(()))
        if any(row.note.translation is not None for row in rows):
            sampler = values["log_probs"].detach() if self._clip is None else values["old_log_probs"]
            teacher = share_chunks(sampler.float(), teacher, _number_chunks(rows).to(teacher.device))
        ratio = None if self._clip is None else self._clip(values["old_log_probs"][sampled].float())
        losses, statistics = opd_token_losses(student, teacher[sampled], self._objective.opd.advantage_clip, ratio)
        if "rollout_is_weights" in values:
            losses = losses * values["rollout_is_weights"][sampled]
        for name, value in statistics.items():
            self._means[f"opd/{name}"].append((value, len(losses)))
        self._record("opd/loss", losses)
        return losses


class DemonstrationTerms(Terms):
    """The likelihood of the demonstrations (`offline`), and of the teacher's likeliest tokens in them (`preferred`)."""

    def __init__(self, batch: Batch, runner: Runner, preferred_weight: float) -> None:
        super().__init__(batch, runner)
        self._preferred_weight = preferred_weight
        self.names = ["offline", "preferred"] if preferred_weight else ["offline"]
        self.reads_logits = "preferred" in self.names

    def reader(self, rows: Sequence[Row]) -> Reader:
        tokens = torch.cat([row.tokens.response for row in rows]).to(self._runner.device)
        likeliest = _from_teacher(rows, "likeliest", tokens.new_zeros(()))
        self._record("offline/teacher_agreement", (likeliest == tokens)[self._trained(rows)].float())
        return lambda logits, part: {"preferred": token_log_probs(logits[None], likeliest[None, part])[0][0]}

    def compute(self, rows: Sequence[Row], values: Values) -> dict[str, Tensor]:
        trained = self._trained(rows)
        weights = torch.cat([torch.full((row.length,), float(row.weight or 0)) for row in rows])
        nll = -values["log_probs"][trained].float()
        losses = weights.to(nll.device)[trained] * nll
        terms = {"offline": self._share(losses, 1, self._trained_tokens)}
        self._record("offline/nll", nll)
        self._record("offline/loss", losses)
        if "preferred" in self.names:
            nll = -values["preferred"][trained].float()
            terms["preferred"] = self._share(nll, self._preferred_weight, self._trained_tokens)
            self._record("offline/preferred_nll", nll)
        return terms

    def _trained(self, rows: Sequence[Row]) -> Tensor:
        return torch.cat([row.trained for row in rows]).to(self._runner.device)


def _number_chunks(rows: Sequence[Row]) -> Tensor:
    """Give each token's chunk a number that no other row has. Under the student's tokenizer, a token is a chunk."""
    numbers, first = [], 0
    for row in rows:
        own = None if row.note.translation is None else torch.from_numpy(row.note.translation.student_chunks)
        numbers.append(first + (torch.arange(row.length) if own is None else own.unique(return_inverse=True)[1]))
        first += row.length
    return torch.cat(numbers)


def _from_teacher(rows: Sequence[Row], field: str, blank: Tensor) -> Tensor:
    """Lay one field of the teacher's output end to end. A row that it has not read gets `blank` for each token."""
    parts = [
        blank.expand(row.length, *blank.shape) if row.teacher is None else getattr(row.teacher, field).to(blank)
        for row in rows
    ]
    return torch.cat(parts)
