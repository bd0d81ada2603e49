"""The fast paths on a bare transformers model, with no trainer. The tests check what the benchmark times."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orarl.losses.softmax import token_log_probs
from orarl.models.passes.attention import BranchingAttention
from orarl.models.passes.packing import TokenRow, pack
from orarl.models.passes.response_head import ResponseHead


class SharedPass:
    """Make this before the model is sharded."""

    def __init__(self, model: Any) -> None:
        self._attention = BranchingAttention(model)
        self._head = ResponseHead(model)

    def log_probs(self, model: Any, rows: Sequence[TokenRow]) -> Tensor:
        """Return the log-probs of all responses, end to end. `model` may be the sharded form of the first."""
        packed = pack(rows)
        tokens = torch.cat([row.response for row in rows])
        names = {name for media in packed.media for name in media}
        media = {name: torch.cat([each[name] for each in packed.media if name in each]) for name in names}
        media = {name: values.to(tokens.device) for name, values in media.items()}

        def read(logits: Tensor, part: slice) -> dict[str, Tensor]:
            return {"log_probs": token_log_probs(logits[None], tokens[None, part], overwrites=True)[0][0]}

        self._attention.branches = packed.branches
        self._head.ask(packed.places, read)
        output = model(packed.input_ids, position_ids=packed.position_ids, use_cache=False, **media)
        return self._head.answer(output.logits)["log_probs"]
