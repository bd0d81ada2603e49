"""The objective as named terms. Each class is the loss function of one of an update's passes."""

import abc
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from verl.utils.device import get_device_id
from verl.workers.utils.padding import no_padding_2_padding

from orarl.config import Objective
from orarl.integrations.verl_plugin.startup.policy_loss import compute_opd_loss
from orarl.integrations.verl_plugin.worker.instructions import WHOLE_NAME
from orarl.integrations.verl_plugin.worker.logits_loss import LogitsLoss, Outputs, hand_over_logits
from orarl.integrations.verl_plugin.worker.own_log_probs import OwnLogProbs
from orarl.integrations.verl_plugin.worker.teacher import Scores
from orarl.integrations.verl_plugin.worker.token_rows import (
    FILLER,
    ROW,
    response_lengths,
    response_places,
    response_tokens,
)
from orarl.integrations.verl_plugin.worker.update_loss import UpdateLoss
from orarl.losses.anchor import token_kl
from orarl.losses.head import Head
from orarl.losses.reductions import distributed_masked_mean, gather_objects
from orarl.losses.softmax import token_log_probs
from orarl.models.passes.response_head import Reader
from orarl.training.step import RowNote


class Terms(LogitsLoss):
    names: list[str]  # of the terms, the same on every rank

    def __init__(
        self, data: TensorDict, notes: Sequence[RowNote | None], scores: Sequence[Scores | None], group: Any
    ) -> None:
        """`notes` and the teacher's `scores` are this rank's, by `ROW`."""
        self.data, self.notes, self.scores, self._group = data, notes, scores, group
        self.total: Tensor | float = 0.0
        self.engine_metrics: dict[str, Any] = {}
        self._means: dict[str, list[tuple[Tensor | float, Tensor | int]]] = defaultdict(list)

    def loss(self, model_output: Outputs, data: TensorDict) -> tuple[Tensor, dict[str, Any]]:
        loss = sum(self.compute(model_output, data).values(), torch.zeros(()))
        self.total = self.total + loss.detach()
        return loss, self.engine_metrics

    @abc.abstractmethod
    def compute(self, model_output: Outputs, data: TensorDict) -> Outputs:
        """One micro-batch's share of each weighted term."""

    def reduce_metrics(self) -> dict[str, float]:
        """Means over the tokens of all ranks, each of which must call this."""
        everyone = gather_objects(list(self._means), self._group)
        return {name: self._pool(self._means[name]) for name in sorted(set().union(*everyone))}

    def _record(self, name: str, values: Tensor) -> None:
        if len(values):
            self._means[name].append((values.detach().mean(), len(values)))

    def _pool(self, means: Sequence[tuple[Any, Any]]) -> float:
        pairs = torch.tensor([[float(mean), int(count)] for mean, count in means], dtype=torch.float64).reshape(-1, 2)
        return distributed_masked_mean(*pairs.to(get_device_id()).unbind(1), group=self._group).item()

    def _of_teacher(self, field: str, data: TensorDict) -> list[Tensor | None]:
        rows = [None if number == FILLER else self.scores[number] for number in data[ROW].tolist()]
        return [None if scores is None else getattr(scores, field) for scores in rows]

    def _by_token(self, field: str, data: TensorDict, blank: Tensor) -> Tensor:
        """The teacher's, for all response tokens. Rows that it did not score have `blank`, and count in no term."""
        rows = zip(self._of_teacher(field, data), response_lengths(data).tolist(), strict=True)
        return torch.cat([blank.expand(length, *blank.shape) if row is None else row.to(blank) for row, length in rows])


class RolloutTerms(Terms):
    """On the step's kept rows: verl's own loss (`policy`), `opd` and `anchor`."""

    def __init__(
        self,
        *args: Any,
        objective: Objective,
        policy: UpdateLoss,
        actor: Any,
        head: Head | None,
        uses_ratio: bool,
        own: OwnLogProbs | None,
    ) -> None:
        super().__init__(*args)
        self._objective, self._policy, self._actor = objective, policy, actor
        self._head, self._uses_ratio, self._own = head, uses_ratio, own
        weights = {"policy": 1, "opd": objective.opd.weight, "anchor": objective.anchor.weight}
        self.names = [name for name, weight in weights.items() if weight]
        if "anchor" in self.names:
            hand_over_logits(self.data)
        tokens = torch.stack([mask.sum() for mask in self.data["response_mask"].unbind()]).long()
        counts = torch.stack([tokens.sum(), tokens[~self._is_oracle(self.data)].sum()]).to(get_device_id())
        dist.all_reduce(counts, group=self._group)
        self._tokens, self._sampled_tokens = counts.tolist()

    def reader(self, data: TensorDict) -> Reader:
        head, reverse = self._head, self._objective.anchor.reverse
        assert head is not None
        hidden = self._by_token("hidden", data, head.weight.new_zeros(head.weight.shape[1]))

        def read(logits: Tensor, part: slice) -> Outputs:
            places = torch.arange(len(logits), device=logits.device)
            return {"anchor": token_kl(logits, places, lambda piece: head.logits(hidden[part][piece]), reverse)}

        return read

    def compute(self, model_output: Outputs, data: TensorDict) -> Outputs:
        is_oracle = self._is_oracle(data)
        if self._own is not None:
            data = self._own.fill(model_output, data, is_oracle)
        # PPO's loss is proportional to the advantages, and verl adds its entropy and KL terms in the same function.
        weight = self._objective.opd.task_weight
        weighted = data if weight == 1 else data.clone(recurse=False).set("advantages", data["advantages"] * weight)
        policy, self.engine_metrics = self._policy(model_output, weighted, self._group)
        terms = {"policy": policy}

        log_prob = no_padding_2_padding(model_output["log_probs"], data)
        columns = data.select("response_mask", "old_log_probs", "rollout_is_weights", strict=False).to_padded_tensor()
        mask = columns["response_mask"].bool()
        sampled = mask & ~is_oracle[:, None]
        log_ratio = (log_prob.detach() - columns["old_log_probs"])[sampled].float()
        self._record("guards/approx_kl", log_ratio.expm1() - log_ratio)

        if "opd" in self.names:
            rows = [torch.zeros(0) if row is None else row for row in self._of_teacher("log_probs", data)]
            teacher = torch.stack([pad(row, (0, mask.shape[1] - len(row))) for row in rows]).to(mask.device)
            self._actor.global_batch_info["dp_size"] = data["dp_size"]
            terms["opd"], stats = compute_opd_loss(
                columns["old_log_probs"],
                log_prob,
                data["advantages"],
                mask,
                config=self._actor,
                rollout_is_weights=columns.get("rollout_is_weights", None),
                teacher_log_prob=teacher,
                is_oracle=is_oracle,
                sampled_tokens=self._sampled_tokens,
                uses_ratio=self._uses_ratio,
                settings=replace(self._objective.opd, task_weight=0),
            )
            for name, value in stats.items():
                self._means[name].append((value, sampled.sum()))
        if "anchor" in self.names:
            kl = no_padding_2_padding(model_output["anchor"], data)[mask]
            terms["anchor"] = kl.sum() * (self._objective.anchor.weight * data["dp_size"] / max(self._tokens, 1))
            self._record("anchor/kl", kl)
        return terms

    def reduce_metrics(self) -> dict[str, float]:
        metrics = super().reduce_metrics()
        if "opd/advantage_std" in metrics:  # the spread within the micro-batches, and that between them
            parts = zip(self._means["opd/advantage_std"], self._means["opd/advantage_mean"], strict=True)
            mean = metrics["opd/advantage_mean"]
            variances = [(std**2 + (own - mean) ** 2, count) for (std, count), (own, _) in parts]
            metrics["opd/advantage_std"] = self._pool(variances) ** 0.5
            metrics["opd/tokens"] = float(self._sampled_tokens)
        if self._own is not None:
            metrics |= {
                WHOLE_NAME + name: value for name, value in self._own.describe(self._actor, self._group).items()
            }
        return metrics | self._policy.reduce_metrics(self._group, get_device_id())

    def _is_oracle(self, data: TensorDict) -> Tensor:
        notes = [self.notes[number] for number in data[ROW].tolist()]
        return torch.tensor([note is not None and note.is_oracle for note in notes], device=data[ROW].device)


class OfflineTerms(Terms):
    """On demonstrations: their likelihood (`offline`), and that of the teacher's choices in them (`preferred`)."""

    def __init__(self, *args: Any, weights: Sequence[float], preferred_weight: float, tokens: int) -> None:
        """`weights` are this rank's rows', and `tokens` counts the response tokens of all ranks."""
        super().__init__(*args)
        self.weights, self._preferred_weight, self._tokens = weights, preferred_weight, tokens
        self.names = ["offline", "preferred"] if preferred_weight else ["offline"]
        if preferred_weight:
            hand_over_logits(self.data)

    def reader(self, data: TensorDict) -> Reader:
        tokens = response_tokens(data)
        likeliest = self._by_token("likeliest", data, tokens.new_zeros(()))
        is_real = data[ROW].repeat_interleave(response_lengths(data)) != FILLER
        self._record("offline/teacher_agreement", (likeliest == tokens)[is_real].float())
        return lambda logits, part: {"preferred": token_log_probs(logits[None], likeliest[None, part])[0][0]}

    def compute(self, model_output: Outputs, data: TensorDict) -> Outputs:
        numbers, each = data[ROW].tolist(), response_places(data)
        row_of_token = data[ROW].repeat_interleave(data["responses"].offsets().diff())
        is_real = row_of_token != FILLER
        places, share = torch.cat(each)[is_real], data["dp_size"] / self._tokens
        weights = torch.tensor([0 if number == FILLER else self.weights[number] for number in numbers])
        weights = weights.to(places.device).repeat_interleave(data["responses"].offsets().diff())[is_real]

        nll = -model_output["log_probs"].values()[places].float()
        terms = {"offline": (weights * nll).sum() * share}
        self._record("offline/nll", nll)
        self._record("offline/loss", weights * nll)
        if self._preferred_weight:
            nll = -model_output["preferred"].values()[places].float()
            terms["preferred"] = nll.sum() * (self._preferred_weight * share)
            self._record("offline/preferred_nll", nll)
        return terms
