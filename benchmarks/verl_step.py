"""A step through verl's own command, on the CPU: the log-prob passes and the update, and the whole step.

    python benchmarks/verl_step.py [KEY=VALUE ...]

It starts a private Ray for each method, and takes about a quarter of an hour on two cores.
"""

import argparse
import os
import random
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import pandas
from hardware import describe_cpu
from measuring import spread
from small_model import QWEN_TOKENS, SIZES, SPECIAL, make_hybrid_model, make_model, make_tokenizer

from orarl.integrations.launch.local_run import read_json_lines, run_verl

PROMPTS, STEPS = 3, 4  # the first step warms up
SHAPES = {"long-prompt": (1024, 16), "long-answer": (32, 256)}
WORDS = [f"w{number}" for number in range(SIZES["vocab_size"] - len(SPECIAL) - len(QWEN_TOKENS))]
MODELS: dict[str, Callable[..., Any]] = {"llama": make_model, "qwen3_5": make_hybrid_model}
METHODS = {
    "GRPO": ["+orarl=cpu", "algorithm.adv_estimator=grpo"],
    # A KL reward keeps all 9 rows for the old pass. Its reference pass is taken out of the times.
    "published order": [
        *("+orarl=cpu", "algorithm.adv_estimator=orarl", "algorithm.use_kl_in_reward=true"),
        "++algorithm.orarl.speed={response_logits:false,shared_prompt:false}",
    ],
    "GRPO, fast paths": ["+orarl=[cpu,fast]", "algorithm.adv_estimator=grpo"],
    "OraRL": ["+orarl=cpu", "algorithm.adv_estimator=orarl"],
    "auto": ["+orarl=[cpu,auto]"],
}


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    return 1.0 if solution_str == ground_truth else zlib.crc32(solution_str.encode()) / 2**33


def write_inputs(folder: Path, model: Any, prompt: int, response: int) -> list[str]:
    """Every prompt, rollout and oracle has just these lengths, and no two are alike. Returns the overrides."""
    rng = random.Random(0)
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(WORDS)
    tokenizer.add_tokens(QWEN_TOKENS)
    tokenizer.save_pretrained(folder)
    rows = [
        {
            "data_source": "words",
            "prompt": [{"role": "user", "content": " ".join(rng.choices(WORDS, k=prompt - 1))}],
            "reward_model": {"ground_truth": " ".join(rng.choices(WORDS, k=response - 1))},
        }
        for _ in range(PROMPTS * STEPS)
    ]
    pandas.DataFrame(rows).to_parquet(folder / "train.parquet")
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    settings = {
        "data.train_files": f"'{folder}/train.parquet'",
        "data.val_files": "${data.train_files}",
        "data.train_batch_size": PROMPTS,
        "data.max_prompt_length": prompt,
        "data.max_response_length": response,
        "reward.custom_reward_function.path": f"'{Path(__file__).resolve()}'",
        "actor_rollout_ref.model.path": f"'{folder}'",
        "actor_rollout_ref.rollout.n": 8,
        "actor_rollout_ref.rollout.ignore_eos": True,
        "actor_rollout_ref.actor.ppo_mini_batch_size": PROMPTS,
        "+ray_kwargs.ray_init.runtime_env.env_vars.PYTHONPATH": f"'{os.pathsep.join(filter(None, paths))}'",
        "trainer.total_training_steps": STEPS,
        "trainer.val_before_train": False,
        "trainer.logger": "[file]",
        "hydra.run.dir": f"'{folder}'",
    }
    return [f"{key}={value}" for key, value in settings.items()]


def measure(folder: Path, overrides: list[str]) -> dict[str, list[float]]:
    (log := folder / "metrics.jsonl").unlink(missing_ok=True)
    run_verl(overrides, folder / "verl.log", log, STEPS)
    steps = [line["data"] for line in read_json_lines(log) if line["step"] > 1]
    return {
        "passes": [step["timing_s/old_log_prob"] + step["timing_s/update_actor"] for step in steps],
        "sampling": [step["timing_s/gen"] for step in steps],
        "step": [step["timing_s/step"] - step.get("timing_s/ref", 0) for step in steps],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--model", choices=MODELS, default="llama")
    options = parser.parse_args()
    model = MODELS[options.model](SIZES)
    print(f"{describe_cpu()}; {model.num_parameters():,} parameters, {PROMPTS} prompts a step")
    for prompt, response in map(SHAPES.__getitem__, options.shapes):
        with tempfile.TemporaryDirectory() as name:
            common = [*write_inputs(Path(name), model, prompt, response), *options.overrides]
            results = {method: measure(Path(name), [*METHODS[method], *common]) for method in options.methods}
        print(f"\nPrompts of {prompt} tokens, answers of {response}: seconds, and times as fast as the first")
        first = results[options.methods[0]]
        for method, stages in results.items():
            ratios = {stage: median(first[stage]) / median(values) for stage, values in stages.items()}
            cells = (f"{stage} {spread(values)}, {ratios[stage]:.2f}" for stage, values in stages.items())
            print(f"{method:<18}{'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
