"""The log-prob passes and the update of a step, without a trainer: time and peak activation memory.

    PYTHONPATH=. python benchmarks/passes.py

It needs only torch and transformers. A GPU gets a model of Qwen3-4B's shape, in bfloat16 and with gradient
checkpointing, or of Qwen3-0.6B's if it has less than 70 GiB. A CPU gets a small one, in float32 and without. Every
method has the same limit on a micro-batch.
"""

import copy
import functools
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch
from measuring import DEVICE, card_gib, describe_device, make_parser, peak_bytes, save_speed_ups, spread, time_in_turns
from shared_pass import SharedPass
from small_model import SIZES
from transformers import AutoModelForCausalLM, Qwen3Config

from orarl.losses.softmax import token_log_probs
from orarl.models.passes.micro_batches import MicroBatcher, estimate_footprint, tokens_of_micro_batch
from orarl.models.passes.packing import TokenRow

QWEN3_4B = {"vocab_size": 151936, "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_06B = QWEN3_4B | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_06B |= {"num_attention_heads": 16}
CASES = "long prompts", "long answers"
SHAPES = [(4096, 32), (256, 2048)] if DEVICE == "cuda" else [(1024, 16), (32, 256)]
TINY_SHAPES = [(32, 2), (2, 16)]
GROUPS = 3


def plain_passes(model: Any, scored: Sequence[TokenRow], trained: Sequence[TokenRow], size: int) -> None:
    """Compute logits at every position, and in the old pass their entropy, as verl's engine does."""
    for rows, trains in ((scored, False), (trained, True)):
        for start in range(0, len(rows), size):
            tokens = torch.stack([row.tokens for row in rows[start : start + size]])
            with torch.set_grad_enabled(trains):
                logits = model(tokens, use_cache=False).logits
                # This is as cheap as flash-attn's kernel, which verl takes.
                log_probs, _ = token_log_probs(logits, tokens.roll(-1, 1), overwrites=True)
                if trains:
                    log_probs[:, len(rows[0].prompt) - 1 : -1].mean().backward()
                del logits, log_probs


def fast_passes(shared: SharedPass, model: Any, rows: Sequence[TokenRow], size: int) -> None:
    footprint = estimate_footprint(model.config, trains=True, is_checkpointed=model.is_gradient_checkpointing)
    for numbers in MicroBatcher(rows, tokens_of_micro_batch(rows, size), footprint).batches:
        shared.log_probs(model, [rows[number] for number in numbers]).mean().backward()


def make_models() -> tuple[Any, Any]:
    """Two with the same weights, one for the plain path and one for the fast paths."""
    sizes: Any = SIZES
    if DEVICE == "cuda":
        sizes = QWEN3_4B if card_gib() >= 70 else QWEN3_06B
    with torch.device(DEVICE):
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        model = AutoModelForCausalLM.from_config(Qwen3Config(**sizes, tie_word_embeddings=True), dtype=dtype).train()
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for each in (model, twin) if DEVICE == "cuda" else ():
        each.gradient_checkpointing_enable({"use_reentrant": False})
    return model, twin


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--brief", action="store_true", help="time only GRPO and OraRL, and leave out their memory")
    parser.add_argument("--micro-batch", type=int, default=4, help="rows (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model, twin = make_models()
    fast = functools.partial(fast_passes, SharedPass(twin), twin)
    size = options.micro_batch
    print(f"{describe_device()}; {model.num_parameters():,} parameters, {GROUPS} groups, micro-batches of {size} rows")

    speed_ups = {}
    for case, (prompt, response) in zip(CASES, TINY_SHAPES if options.tiny else SHAPES, strict=True):
        draw = functools.partial(torch.randint, model.config.vocab_size, device=DEVICE)
        prompts = [draw((prompt,)) for _ in range(GROUPS)]
        rows = {n: [TokenRow(own, draw((response,))) for own in prompts for _ in range(n)] for n in (4, 8, 9)}
        ways = {
            "GRPO": functools.partial(plain_passes, model, rows[8], rows[8], size),
            "published order": functools.partial(plain_passes, model, rows[9], rows[4], size),
            "GRPO, fast paths": functools.partial(fast, rows[8], size),
            "OraRL": functools.partial(fast, rows[4], size),
        }
        seconds = time_in_turns(
            {name: ways[name] for name in ("GRPO", "OraRL")} if options.brief else ways, options.repeats
        )
        speed_ups[f"Passes, {case}"] = median(seconds["GRPO"]) / median(seconds["OraRL"])
        print(f"\nPrompts of {prompt} tokens, answers of {response}")
        for name, values in seconds.items():
            ratio = median(values) / median(seconds["OraRL"])
            peak = "" if options.brief else f"{peak_bytes(ways[name]) / 2**20:8.0f} MiB"
            print(f"{name:<18}{spread(values) + ' s':<28}{ratio:5.2f} times OraRL's{peak}")
    save_speed_ups(options.save, speed_ups, f"{model.num_parameters():,} parameters")


if __name__ == "__main__":
    main()
