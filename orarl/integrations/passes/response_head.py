"""A model's last layer at the positions that predict responses, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from orarl.integrations.passes.architectures import has_plain_head

# From the logits of a slice of the response tokens, (tokens, vocabulary), to named values of shape (tokens,).
Reader = Callable[[Tensor, slice], dict[str, Tensor]]

# Logits in a chunk. Each chunk adds a whole gradient of the layer's weights, so a GPU's are larger.
CHUNK_ELEMENTS = {"cpu": 2**25, "gpu": 2**28}


class ResponseHead:
    """Call `ask` before each call of the model, and `answer` with its logits.

    The chunks run inside the layer's own `forward`, which is the only place where FSDP has its weights whole. Their
    values then pass for its output, so a model that changes its logits afterwards gets them in one piece.
    """

    def __init__(self, model: Any, selects: bool = True) -> None:
        """Without `selects`, the model makes logits at every position."""
        self._selects, self._has_chunks = selects, selects and has_plain_head(model.config)
        if selects:
            layer = model.get_output_embeddings()
            self._vocabulary, self._layer, layer.forward = layer.weight.shape[0], layer.forward, self._forward

    def ask(self, places: Tensor, read: Reader) -> None:
        """`places` count through the model's rows laid end to end, padding included."""
        self._places, self._read = places, read

    def answer(self, logits: Tensor) -> dict[str, Tensor]:
        places, read = vars(self).pop("_places"), vars(self).pop("_read")
        if self._has_chunks:
            return dict(zip(self._names, logits.unbind(), strict=True))
        logits = logits.flatten(end_dim=-2)
        return read(logits if self._selects else logits[places], slice(None))

    def _forward(self, hidden: Tensor) -> Tensor:
        hidden, read = hidden.flatten(end_dim=-2)[self._places], self._read
        if not self._has_chunks:
            return self._layer(hidden[None])

        def read_chunk(states: Tensor, part: slice) -> Tensor:
            values = read(self._layer(states), part)
            self._names = list(values)
            return torch.stack([column.float() for column in values.values()])

        size = max(CHUNK_ELEMENTS["cpu" if hidden.is_cpu else "gpu"] // self._vocabulary, 1)
        chunks = [(states, slice(n * size, (n + 1) * size)) for n, states in enumerate(hidden.split(size))]
        # The last chunk is the first on the way back, so only the others need to be computed again.
        values = [checkpoint(read_chunk, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        return torch.cat([*values, read_chunk(*chunks[-1])], 1)
