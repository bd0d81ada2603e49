"""The fast paths on a bare transformers model, with no trainer."""

import torch

from orarl.losses.softmax import token_log_probs
from orarl.models.passes.attention import BranchingAttention
from orarl.models.passes.packing import TokenRow, pack
from orarl.models.passes.response_head import ResponseHead


def token_row(row, device="cpu"):
    prompt, response = (torch.tensor(row[name], device=device) for name in ("prompts", "responses"))
    positions = row.get("positions")
    if positions is not None:
        positions = torch.cat([torch.arange(positions.shape[1])[None], positions]).to(device)
    return TokenRow(prompt, response, positions, row.get("media"))


class SharedPass:
    """Make this before the model is sharded."""

    def __init__(self, model):
        self._attention, self._head = BranchingAttention(model), ResponseHead(model)

    def log_probs(self, model, rows, device="cpu"):
        """Of all responses, end to end."""
        packed = pack([token_row(row, device) for row in rows])
        tokens = torch.tensor([token for row in rows for token in row["responses"]], device=device)
        names = {name for media in packed.media for name in media}
        media = {name: torch.cat([each[name] for each in packed.media if name in each]).to(device) for name in names}

        def read(logits, part):
            return {"log_probs": token_log_probs(logits[None], tokens[None, part], overwrites=True)[0][0]}

        self._attention.branches = packed.branches
        self._head.ask(packed.places, read)
        output = model(packed.input_ids, position_ids=packed.position_ids, use_cache=False, **media)
        return self._head.answer(output.logits)["log_probs"]
