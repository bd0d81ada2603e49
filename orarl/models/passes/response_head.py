"""A model's last layer at the positions that predict responses, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.utils.checkpoint import checkpoint

from orarl.models.passes.architectures import has_plain_head

# A reader takes the logits of a slice of the response tokens, (tokens, vocabulary). It returns named values, (tokens,).
Reader = Callable[[Tensor, slice], dict[str, Tensor]]

# The number of logits in a chunk. Each chunk adds a whole gradient of the layer's weights, so a GPU's are larger.
CHUNK_ELEMENTS = {"cpu": 2**25, "gpu": 2**28}


class ResponseHead:
    """Call `ask` before a call of the model, `answer` with its logits, and `forget` after the last backward pass.

    The chunks run inside the layer's own `forward`, which is the only place where FSDP has its weights whole. Their
    values then pass for its output, so a model that changes its logits afterwards gets them in one piece.
    """

    def __init__(self, model: Any) -> None:
        """Make this before the model is sharded. Until it is asked, the model makes logits at every position."""
        self._module = model.get_output_embeddings()
        self._is_plain = has_plain_head(model.config)
        self._vocabulary = self._module.weight.shape[0]
        self._layer = self._module.forward
        self._module.forward = self._forward
        self._asked: tuple[Tensor, Reader] | None = None

    def ask(self, places: Tensor, read: Reader, in_chunks: bool = True) -> None:
        """Have the next pass read only `places`, which count through the rows laid end to end, padding included."""
        self._asked = places, read
        self._has_chunks = in_chunks and self._is_plain and not self._has_sharded_parts()

    def answer(self, logits: Tensor) -> dict[str, Tensor]:
        assert self._asked is not None
        if self._has_chunks:
            return dict(zip(self._names, logits.unbind(), strict=True))
        return self._asked[1](logits.flatten(end_dim=-2), slice(None))

    def forget(self) -> None:
        """Drop the request. It must outlive the backward pass, in which activation offload calls the layer again."""
        self._asked = None

    def _has_sharded_parts(self) -> bool:
        """Tell if a part, such as an adapter, is sharded. Each call of it is a collective, and ranks' chunks differ."""
        parts = (part for child in self._module.children() for part in child.modules())
        return any(isinstance(part, FullyShardedDataParallel | FSDPModule) for part in parts)

    def _forward(self, hidden: Tensor) -> Tensor:
        if self._asked is None:
            return self._layer(hidden)
        places, read = self._asked
        hidden = hidden.flatten(end_dim=-2)[places]
        if not self._has_chunks:
            return self._layer(hidden[None])

        def read_chunk(states: Tensor, part: slice) -> Tensor:
            values = read(self._layer(states), part)
            self._names = list(values)
            return torch.stack([column.float() for column in values.values()])

        size = self._chunk_size(hidden)
        chunks = [(states, slice(n * size, (n + 1) * size)) for n, states in enumerate(hidden.split(size))]
        # The last chunk is the first on the way back, so only the others need to be computed again.
        values = [checkpoint(read_chunk, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        return torch.cat([*values, read_chunk(*chunks[-1])], 1)

    def _chunk_size(self, hidden: Tensor) -> int:
        """Return the tokens in a chunk. Chunks add a gradient as large as `width` tokens' logits, so must save more."""
        tokens, width = hidden.shape
        size = max(CHUNK_ELEMENTS["cpu" if hidden.is_cpu else "gpu"] // self._vocabulary, 1)
        return max(size, tokens) if torch.is_grad_enabled() and tokens < size + width else size
