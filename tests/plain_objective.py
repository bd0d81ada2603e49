"""The objective's optional terms as their definitions read: in float64, a row at a time, with whole distributions."""

from dataclasses import dataclass

import torch

from tests.tiny_model import END, response_logits


@dataclass
class PlainTeacher:
    model: torch.nn.Module
    temperature: float = 1.0
    end: int = END

    @torch.no_grad()
    def log_probs(self, prompt, response, width):
        """Over the student's first `width` ids."""
        logits = response_logits(self.model.double(), prompt, response)
        logits[:, [END, self.end]] = logits[:, [self.end, END]]
        return (logits[:, :width] / self.temperature).log_softmax(-1)


def picked(log_probs, tokens):
    return log_probs[range(len(tokens)), list(tokens)]


def rollout_terms(model, teacher, rows, temperature, objective, ratio_bounds=None):
    """The weighted sum of `opd` and `anchor`, and their metrics. `ratio_bounds` are PPO's, for several updates."""
    student, taught, old, weights, kl = [], [], [], [], []
    for row in rows:
        logits = response_logits(model, row["prompts"], row["responses"]) / temperature
        theirs = teacher.log_probs(row.get("teacher_prompt") or row["prompts"], row["responses"], logits.shape[1])
        valid = torch.tensor(row["response_mask"]).bool()
        first, second = theirs, logits[:, : theirs.shape[1]].log_softmax(-1)
        first, second = (second, first) if objective.anchor.reverse else (first, second)
        kl.append((first.exp() * (first - second)).sum(-1)[valid])
        if not row.get("is_oracle"):
            student.append(picked(logits.log_softmax(-1), row["responses"])[valid])
            taught.append(picked(theirs, row["responses"])[valid])
            old.append(torch.tensor(row["old_log_probs"]).double()[valid])
            weights.append(torch.tensor(row.get("rollout_is_weights", [1] * len(valid)))[valid])
    student, taught, old, weights, kl = map(torch.cat, (student, taught, old, weights, kl))

    ratio, clip = (student - old).exp(), objective.opd.advantage_clip
    sampler = student.detach() if ratio_bounds is None else old
    advantage = (taught - sampler).clamp(-clip, clip)
    gains = advantage * student
    if ratio_bounds is not None:
        gains = torch.minimum(advantage * ratio, advantage * ratio.clamp(*ratio_bounds))
        gains = torch.where(advantage < 0, torch.maximum(gains, 3 * advantage), gains)  # verl's dual clip
    opd = -(weights * gains).mean()

    metrics = {"guards/approx_kl": (ratio - 1 - ratio.log()).mean()}
    if objective.anchor.weight:
        metrics["anchor/kl"] = kl.mean()
    if objective.opd.weight:
        metrics |= {
            "opd/loss": opd,
            "opd/tokens": torch.tensor(len(student)),
            "opd/advantage_mean": advantage.mean(),
            "opd/advantage_std": advantage.std(correction=0),
            "opd/advantage_positive_fraction": (advantage > 0).double().mean(),
            "opd/advantage_clip_fraction": ((taught - sampler).abs() > clip).double().mean(),
            "opd/student_logp_mean": sampler.mean(),
            "opd/teacher_logp_mean": taught.mean(),
        }
    loss = objective.opd.weight * opd + objective.anchor.weight * kl.mean()
    return loss, {name: value.item() for name, value in metrics.items()}


def offline_terms(model, teacher, examples, preferred_weight):
    """`examples` are (prompt, response, weight). Returns the weighted sum of the two terms, and their metrics."""
    nll, weighted, preferred = [], [], []
    for prompt, response, weight in examples:
        log_probs = response_logits(model, prompt, response).log_softmax(-1)
        nll.append(-picked(log_probs, response))
        weighted.append(weight * nll[-1])
        if preferred_weight:
            preferred.append(-picked(log_probs, teacher.log_probs(prompt, response, log_probs.shape[1]).argmax(-1)))
    terms = {"offline/nll": nll, "offline/loss": weighted, "offline/preferred_nll": preferred}
    means = {name: torch.cat(values).mean() for name, values in terms.items() if values}
    loss = means["offline/loss"] + preferred_weight * means.get("offline/preferred_nll", 0)
    return loss, {name: value.item() for name, value in means.items()}


def gradient_of(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@torch.no_grad()
def exact_kl(before, after, rows, temperature):
    pairs = [[response_logits(m, r["prompts"], r["responses"]) / temperature for m in (before, after)] for r in rows]
    first, second = (torch.cat(logits).log_softmax(-1) for logits in zip(*pairs, strict=True))
    return (first.exp() * (first - second)).sum(-1).mean().item()
