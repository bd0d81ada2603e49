"""`response_token_logps` against float + log_softmax + gather, on a GPU if there is one. It needs only torch.

PYTHONPATH=. python benchmarks/log_probs.py
"""

import functools
from collections.abc import Callable
from statistics import median

import torch
from measuring import DEVICE, card_gib, describe_device, make_parser, peak_bytes, save_speed_ups, spread, time_in_turns
from torch import Tensor

from orarl import response_token_logps

# The plain formula needs about 8 GiB for each row on a GPU.
SHAPE = (min(max(int(card_gib() // 9), 1), 8), 2048, 151936) if DEVICE == "cuda" else (4, 256, 151936)
TINY_SHAPE = (2, 64, 3000)


def plain(logits: Tensor, tokens: Tensor, start: int) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def main() -> None:
    options = make_parser(__doc__).parse_args()
    shape = TINY_SHAPE if options.tiny else SHAPE
    logits = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, 3).requires_grad_()
    tokens = torch.randint(shape[2], shape[:2], device=DEVICE)
    upstream = torch.randn(shape[:2], device=DEVICE)

    def both_ways(function: Callable[..., Tensor]) -> None:
        torch.autograd.grad(function(logits, tokens, 1), logits, upstream)

    functions = {"plain": plain, "ours": response_token_logps}
    ways = {name: functools.partial(both_ways, function) for name, function in functions.items()}
    copy = functools.partial(torch.empty_like(logits).copy_, logits.detach())
    seconds = time_in_turns(ways | {"copy": copy}, repeats=20 if DEVICE == "cuda" else 5)
    exact = logits.detach()[0, :64].double().log_softmax(-1).gather(-1, tokens[0, :64, None])[:, 0]

    print(f"{describe_device()}; bfloat16 logits of {list(shape)}")
    for name, function in functions.items():
        with torch.no_grad():
            forward = functools.partial(function, logits, tokens, 1)
            error, extra = (forward()[0, :64] - exact).abs().max(), peak_bytes(forward) / logits.nbytes
        print(
            f"{name:<6}forward and backward {spread(seconds[name], 1000)} ms, largest error {error:.0e}, "
            f"extra memory without a gradient {extra:.3f} of the logits"
        )
    slow, ours, floor = median(seconds["plain"]), median(seconds["ours"]), 1.5 * median(seconds["copy"])
    print(f"{slow / ours:.1f} times as fast, and {ours / floor:.2f} times the floor of two reads and a write.")
    save_speed_ups(options.save, {"Log-probs": slow / ours}, f"logits of {list(shape)}")


if __name__ == "__main__":
    main()
