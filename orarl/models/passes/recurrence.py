"""A gated delta layer over a packed sequence, as in Qwen3.5 and Qwen3-Next.

Such a layer mixes tokens in two places: a short convolution, and a recurrence over a state. Each response starts from
its prompt's last inputs in the first, and from its prompt's final state in the second. The gradient flows back through
both. Those two functions are replaced while the layer runs, and nothing else is.
"""

import functools
import inspect
import itertools
import logging
import math
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu
from torch.nn.utils.rnn import pad_sequence

from orarl.models.passes.packing import Branches

logger = logging.getLogger(__name__)

CHUNK = 64  # Both kernels take this many tokens at a time.
Inputs = Sequence[Tensor]  # one sequence's queries, keys, values, decays and betas, each (tokens, heads, ...)
Rule = Callable[..., tuple[Tensor, Tensor]]


class BranchingRecurrence:
    """Serves one decoder layer, which gets the pack's `branches` as a keyword."""

    _branches: Branches
    is_on = False

    def __init__(self, decoder_layer: Any) -> None:
        """Raise an AttributeError if the layer finds the two functions in a place that is not known."""
        self._layer = layer = decoder_layer.linear_attn
        modeling = sys.modules[type(layer).__module__]
        self._own_rule = inspect.unwrap(modeling.torch_chunk_gated_delta_rule)
        self._reach = layer.conv_kernel_size - 1
        # They are attributes of the layer in transformers 5.9 and in verl's version, and its module's in 5.17.
        if hasattr(layer, "chunk_gated_delta_rule"):
            self._owner, self._names = layer, ("causal_conv1d_fn", "chunk_gated_delta_rule")
        else:
            self._owner, self._names = modeling, ("causal_conv1d_fn", "torch_chunk_gated_delta_rule")
        self._plain = [getattr(self._owner, name) for name in self._names]
        decoder_layer.register_forward_pre_hook(self._note_branches, with_kwargs=True)
        layer.register_forward_pre_hook(lambda *_: self._put(self._convolve, self._recur))
        layer.register_forward_hook(lambda *_: self._put(*self._plain), always_call=True)

    def _put(self, *functions: Any) -> None:
        if self.is_on:
            for name, function in zip(self._names, functions, strict=True):
                setattr(self._owner, name, function)

    def _note_branches(self, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if "branches" in kwargs:
            self._branches = kwargs["branches"]

    def _convolve(self, x: Tensor, *weights: Any, **options: Any) -> Tensor:
        """Take and return (1, channels, tokens). One call serves all, with a lead-in before each sequence."""
        reach, plain = self._reach, self._plain[0]
        pieces = iter(x[0].T.split(self._branches.parts))
        spaced: list[Tensor] = []  # the lead-ins and the parts, in turn
        for _, sizes in self._branches.groups:
            prompt = next(pieces)
            ending = prompt[max(len(prompt) - reach, 0) :]
            lead_in = pad(ending, (0, 0, reach - len(ending), 0))
            spaced += torch.zeros_like(lead_in), prompt
            for response in itertools.islice(pieces, len(sizes)):
                spaced += lead_in, response
        x = torch.cat(spaced).T[None]
        x = silu(self._layer.conv1d(x)[..., : x.shape[-1]]) if plain is None else plain(x, *weights, **options)
        return torch.cat(x[0].T.split(list(map(len, spaced)))[1::2]).T[None]

    def _recur(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **unused: Any
    ) -> tuple[Any, None]:
        """Run all prompts, and then all responses. Tensors are (1, tokens, heads, ...)."""
        parts = list(zip(*(each[0].split(self._branches.parts) for each in (query, key, value, g, beta)), strict=True))
        prompts: list[int] = []
        owners: dict[int, int] = {}  # the group of each response that has tokens, by its number among the parts
        number = 0
        for group, (_, sizes) in enumerate(self._branches.groups):
            prompts.append(number)
            owners |= {number + place: group for place, size in enumerate(sizes, 1) if size}
            number += 1 + len(sizes)

        first, states = self._run([parts[number] for number in prompts], None)
        outputs = dict(zip(prompts, first, strict=True))
        if owners:
            second, _ = self._run([parts[number] for number in owners], [states[group] for group in owners.values()])
            outputs |= zip(owners, second, strict=True)
        return torch.cat([outputs[number] for number in sorted(outputs)])[None], None

    def _run(self, sequences: list[Inputs], states: list[Tensor] | None) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        library, own, value = find_library_rule(), self._own_rule, sequences[0][2]
        if library is not None and _library_works(library, own, value.device, value.dtype, value.shape[1:]):
            return _recur_at_once(library, sequences, states)
        return recur_in_batches(own, sequences, states)


@functools.cache
def find_library_rule() -> Rule | None:
    """Return the kernel of flash-linear-attention, if that can run here."""
    from transformers.utils.import_utils import is_flash_linear_attention_available

    if not is_flash_linear_attention_available():
        return None
    return pkgutil.resolve_name("fla.ops.gated_delta_rule:chunk_gated_delta_rule")


@functools.cache
def _library_works(library: Rule, own: Rule, device: torch.device, dtype: torch.dtype, shape: tuple[int, int]) -> bool:
    """Compare the two on heads of this shape. Plain training never needs the gradient through a final state."""
    random, sizes = torch.Generator().manual_seed(0), (70, 3, 66, 1)
    columns = [torch.randn(sum(sizes), *shape, generator=random).to(device, dtype) for _ in range(3)]
    rates = torch.rand(2, sum(sizes), shape[0], generator=random).to(device)
    columns += -0.1 * rates[0], rates[1].to(dtype)

    def run(recur: Callable[..., Any]) -> list[Tensor]:
        inputs = [column.clone().requires_grad_() for column in columns]
        sequences = list(zip(*(each.split(sizes) for each in inputs), strict=True))
        output = torch.cat(list(recur(sequences[2:], list(recur(sequences[:2], None)[1]))[0])).float()
        return [output.detach(), *torch.autograd.grad(output.square().sum(), inputs)]

    # A checkpointed layer around this must not count what it saves.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    try:
        with torch.enable_grad(), unhooked, torch.autocast(device.type, enabled=False):
            ways = functools.partial(_recur_at_once, library), functools.partial(recur_in_batches, own)
            for found, expected in zip(*map(run, ways), strict=True):
                if not (error := (found.float() - expected).norm() / expected.float().norm()) < 0.1:  # NaN fails too.
                    raise AssertionError(f"its result is off by {error:.0%}")
    except Exception as error:  # The library's back ends and their compilers raise many kinds.
        logger.warning("orarl: the recurrent layers take a far slower way, as flash-linear-attention failed: %s", error)
        return False
    return True


def _recur_at_once(
    rule: Rule, sequences: list[Inputs], states: list[Tensor] | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Call the kernel of flash-linear-attention, which takes sequences end to end.

    Return each sequence's outputs. Without `states` to start from, also return each one's final state.
    """
    sizes = tuple(len(inputs[0]) for inputs in sequences)
    columns = [torch.cat(column)[None] for column in zip(*sequences, strict=True)]
    output, finals = _call(rule, columns, states, cu_seqlens=_find_bounds(sizes, columns[0].device))
    return output[0].split(sizes), finals


def recur_in_batches(
    rule: Rule, sequences: list[Inputs], states: list[Tensor] | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Do the same with transformers' own function, which takes a padded batch, on sequences of similar length.

    A padding token has a decay of 1 and a beta of 0, so it leaves the state as it is.
    """
    sizes = [len(inputs[0]) for inputs in sequences]
    batches: dict[tuple[int, int], list[int]] = {}
    for number, size in enumerate(sizes):
        batches.setdefault((math.ceil(size / CHUNK), min(size, CHUNK).bit_length()), []).append(number)
    outputs: dict[int, Tensor] = {}
    finals: dict[int, Tensor] = {}
    for (chunks, _), numbers in batches.items():
        members = (sequences[number] for number in numbers)
        columns = [pad_sequence(list(column), batch_first=True) for column in zip(*members, strict=True)]
        own_states = states and [states[number] for number in numbers]
        output, last = _call(rule, columns, own_states, chunk_size=math.ceil(columns[0].shape[1] / chunks))
        outputs |= {number: row[: sizes[number]] for number, row in zip(numbers, output.unbind(), strict=True)}
        finals |= zip(numbers, last, strict=False)
    return [outputs[number] for number in sorted(outputs)], [finals[number] for number in sorted(finals)]


def _call(rule: Rule, columns: Inputs, states: list[Tensor] | None, **options: Any) -> tuple[Tensor, Sequence[Tensor]]:
    query, key, value, g, beta = columns
    options |= {"initial_state": torch.stack(states) if states else None, "output_final_state": not states}
    output, finals = rule(query, key, value, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **options)
    return output, () if states else finals.unbind()


@functools.lru_cache(maxsize=4)
def _find_bounds(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Give all layers the same tensor, because the library keeps what it derives from one by its identity."""
    return torch.tensor([0, *itertools.accumulate(sizes)], device=device)
