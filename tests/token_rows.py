"""Turns a row of tests/architectures.py into the product's row. The references must not import this."""

import torch

from orarl.models.passes.packing import TokenRow


def token_row(row, device="cpu"):
    prompt, response = (torch.tensor(row[name], device=device) for name in ("prompts", "responses"))
    positions = row.get("positions")
    if positions is not None:
        positions = torch.cat([torch.arange(positions.shape[1])[None], positions]).to(device)
    return TokenRow(prompt, response, positions, row.get("media"))
