"""Matrix products of 16-bit numbers as a GPU makes them: summed in float32, and rounded once.

On a CPU without instructions for them, torch's own take 10 to 70 times as long as those in float32.
"""

import functools
import warnings

import torch
from torch import Tensor


@functools.cache  # the kernels last as long as the library object
def sum_in_float32() -> torch.library.Library:
    """Replace torch's products for the rest of this process. Ours call the `out=` forms, which stay torch's own."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("mm", "addmm", "bmm"):
            library.impl(name, functools.partial(_multiply, name), "CPU")
    return library


def _multiply(name: str, *factors: Tensor, **options: float) -> Tensor:
    dtype = factors[-1].dtype
    if dtype in (torch.bfloat16, torch.float16) and all(factor.dtype == dtype for factor in factors):
        factors = tuple(factor.float() for factor in factors)
    return getattr(torch, name)(*factors, **options, out=factors[-1].new_empty(0)).to(dtype)
