"""The first stage's learning rate and batch size, and the rule by which it stops."""

import math
from dataclasses import dataclass
from typing import Any

_RATE, _AT_WEIGHTS, _EXPONENT = 2e-4, 1.2e8, -0.6
_HIGHEST_RATE, _LORA_FACTOR = 2e-3, 10
_WARM_UP = 4  # updates
_DECAYS_OVER = 0.5  # the last part of the stage's allowance
_LEAST_GAIN = 0.01  # A check must lower the best loss so far by this share.
_AFTER_A_STALL = 1 / 3
_LEARNT = 1e-3  # At this loss for each token, nothing is left to learn.


def default_rate(model_config: Any, uses_lora: bool) -> float:
    """Return a usual rate for fine-tuning with Adam: 2e-4 at 135M weights, 2e-5 at 7B and 5e-6 at 70B.

    The size is that of a dense model of this depth and width. LoRA gets ten times the rate.
    """
    text = model_config.get_text_config()
    weights = 12 * text.num_hidden_layers * text.hidden_size**2
    rate = _RATE * (weights / _AT_WEIGHTS) ** _EXPONENT
    return float(min(rate * (_LORA_FACTOR if uses_lora else 1), _HIGHEST_RATE))


def default_batch_size(samples: int, ranks: int) -> int:
    """Return 16 rows for 1,000 samples, 50 for 10,000 and at most 256, rounded up to a multiple of the ranks."""
    rows = min(max(round(math.sqrt(samples) / 2), 16), 256)
    return ranks * math.ceil(rows / ranks)


def shape_rate(update: int, progress: float) -> float:
    """Return the share of the rate for an update, counted from 0, once `progress` of the allowance is used."""
    return min((update + 1) / _WARM_UP, 1, (1 - progress) / _DECAYS_OVER)


@dataclass
class Plateau:
    """Follows the held-back oracles' loss. A stall cuts the rate to a third, and the second in a row ends the stage.

    A single stall may be only the noise of a high rate, and the model gains most from annealing just then.
    """

    best: float = math.inf
    stalls: int = 0  # in a row
    factor: float = 1.0  # on the rate

    def observe(self, loss: float) -> None:
        has_gained = loss < self.best * (1 - _LEAST_GAIN)
        self.best = min(self.best, loss)
        self.stalls = 0 if has_gained else self.stalls + 1
        self.factor *= 1 if has_gained else _AFTER_A_STALL

    @property
    def is_reached(self) -> bool:
        return self.stalls >= 2 or self.best < _LEARNT
