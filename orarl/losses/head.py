"""A frozen model's last layer. It lets us keep a position's hidden state in place of its far larger logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orarl.losses.anchor import LOG_FLOOR, chunks, floored


@dataclass(frozen=True, eq=False)
class Head:
    weight: Tensor  # (vocabulary, hidden size)
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    temperature: float = 1.0

    def logits(self, hidden: Tensor) -> Tensor:
        """Return (positions, vocabulary) logits in the weights' precision, so that they round as the student's do."""
        logits = torch.nn.functional.linear(hidden.to(self.weight), self.weight, self.bias)
        if self.scale != 1:
            logits = logits * self.scale
        if self.soft_cap:
            logits = (logits / self.soft_cap).tanh() * self.soft_cap
        return logits if self.temperature == 1 else logits / logits.new_tensor(self.temperature)

    def score(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's log-probability, and the likeliest token in its place. Both are (positions,)."""
        vocabulary = len(self.weight)
        log_probs, likeliest = [], []
        for part in chunks(max(len(tokens), 1), vocabulary):
            every = self.logits(hidden[part]).log_softmax(-1, dtype=torch.float32)
            log_probs.append(every.gather(1, tokens[part, None].clamp(max=vocabulary - 1)).squeeze(1))
            likeliest.append(every.argmax(-1))
        return floored(torch.cat(log_probs)).masked_fill(tokens >= vocabulary, LOG_FLOOR), torch.cat(likeliest)
