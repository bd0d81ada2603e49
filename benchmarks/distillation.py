"""Distils a SmolLM2 that was trained on XQuAD into two students, through `orarl compare`, with one core for each run.

    python benchmarks/distillation.py --data FOLDER [--core 0] [--seeds 0] [STUDENT ...]

Each method first tries its rates for a third of the time, on the validation prompts. It then runs at the best of them,
and is scored on the test prompts. Each run goes to results/distillation.json as soon as it ends, and is not made again.
Without a student, the command only prints the table.
"""

import argparse
import json
import os
from pathlib import Path

import pandas
import public_tasks
from comparing import run_comparison
from hardware import computes_bfloat16
from learning_inputs import OUT, PRETRAINED, write_inputs
from stored_results import Results, best_rate

from orarl.cli.demo import fetch_model
from orarl.cli.main import main as run_command
from orarl.integrations.launch.local_run import quote, read_json_lines
from orarl.toolkit.report.logs import Run, find_runs

RESULTS, HERE = Results("distillation.json"), OUT / "distillation"
TASK, TOKENS, SECONDS = "xquad", 16, 240
TEACHER, RESPONSES = HERE / "teacher", HERE / "responses.parquet"
STUDENTS = {"smollm2": PRETRAINED, "gpt2": "openai-community/gpt2"}
# With a reward, a prompt needs several rollouts. Either way a step has about as much work.
SIZES = {"opd": (8, 1), "sft": (8, 1), "grpo+opd": (4, 4), "opd_grpo": (8, 4)}
# Each sweep starts from these. The last is the rate of RL alone, after distillation at the best rate of `opd`.
RATES = {"opd": (3e-5, 1e-4), "sft": (3e-5, 1e-4), "grpo+opd": (3e-5, 1e-4), "opd_grpo": (3e-6, 1e-5)}
GPT2_TEMPLATE = "{{ messages[-1].content }}\nAnswer:"


def train(name: str, method: str, model: str, rate: float, settings: dict[str, object], flags: list[str]) -> Run:
    folder, _ = write_inputs(TASK)
    prompts, rollouts = SIZES[method]
    common = {
        "actor_rollout_ref.model.path": quote(model),
        "actor_rollout_ref.rollout.n": rollouts,
        "data.train_files": quote(folder / "train.parquet"),
        "data.val_files": quote(folder / "validation.parquet"),
        "data.train_batch_size": prompts,
        "data.max_response_length": TOKENS,
        "++algorithm.orarl.speed.self_check": "false",
        "++algorithm.orarl.time.validations": 1,
    }
    out = HERE / "runs" / name
    flags = [*flags, "--out", str(out), "--methods", method, "--lrs", str(rate)]
    run_comparison(flags, "[cpu,tasks]", common | settings, in_bfloat16=computes_bfloat16())
    return find_runs([out])[0]


def make_teacher() -> None:
    """Fine-tune the teacher, and write the training data once more with its responses as the annotations."""
    folder, start = write_inputs(TASK)
    if not TEACHER.exists():
        flags = ["--seconds", str(SECONDS), "--seeds", "0", "--test", str(folder / "test.parquet")]
        saving: dict[str, object] = {"trainer.save_freq": 1000}
        run = train("teacher", "sft", start, best_rate(TASK, "sft"), saving, flags)
        RESULTS.put(["teacher"], round(run.after or 0, 4))
        run_command(["export", str(run.path.with_name("checkpoints")), "--out", str(TEACHER)])
    if not RESPONSES.exists():
        shown, lines = HERE / "demonstrations.jsonl", HERE / "responses.jsonl"
        flags = ["--data", str(folder / "train.parquet"), "--max-tokens", str(TOKENS), "--out", str(shown)]
        run_command(["teacher", "generate", "--teacher", str(TEACHER), *flags])
        records = [{"question": r["prompt"][-1]["content"], "answer": r["response"]} for r in read_json_lines(shown)]
        pandas.DataFrame(records).to_json(lines, orient="records", lines=True)
        flags = ["--task", "token_f1", "--instruction", "", "--system", public_tasks.SYSTEM, "--out", str(RESPONSES)]
        run_command(["data", "prepare", str(lines), *flags])


def make_student(name: str) -> str:
    """GPT-2 gets a chat template, no dropout, and the two entries of a config by which verl knows a language model."""
    if name != "gpt2":
        return fetch_model(STUDENTS[name])
    if not (folder := HERE / name).exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "summary_first_dropout"), 0.0)
        AutoModelForCausalLM.from_pretrained(STUDENTS[name], **dropouts).save_pretrained(folder)
        AutoTokenizer.from_pretrained(STUDENTS[name], chat_template=GPT2_TEMPLATE).save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())
        config |= {"architectures": ["GPT2ForCausalLM"], "num_key_value_heads": config["n_head"]}
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def measure(student: str, method: str, seeds: list[int]) -> None:
    def stored(of: str, part: str) -> dict[str, float]:
        return dict(RESULTS.read().get(student, {}).get(of, {}).get(part, {}))

    def best(of: str) -> float:
        return float(max(sweep := stored(of, "validation"), key=sweep.__getitem__))

    settings: dict[str, object] = {"++algorithm.orarl.teacher.path": quote(TEACHER)}
    if method == "sft":
        settings = {"data.train_files": quote(RESPONSES)}
    if method == "opd_grpo":
        settings["++algorithm.orarl.opd.lr"] = best("opd")
    model, test = make_student(student), write_inputs(TASK)[0] / "test.parquet"
    for rate in (rate for rate in RATES[method] if str(rate) not in stored(method, "validation")):
        flags = ["--seconds", str(SECONDS // 3), "--seeds", "100"]
        run = train(f"{student}-{method}-{rate}", method, model, rate, settings, flags)
        RESULTS.put([student, method, "validation", str(rate)], round(run.after or 0, 4))
    for seed in (seed for seed in seeds if str(seed) not in stored(method, "test")):
        flags = ["--seconds", str(SECONDS), "--seeds", str(seed), "--test", str(test)]
        run = train(f"{student}-{method}-seed-{seed}", method, model, best(method), settings, flags)
        result = {"rate": best(method), "start": round(run.validation[0], 4), "end": round(run.after or 0, 4)}
        result |= {"steps": max(run.steps), "distilling_steps": len(run.curve("opd/advantage_mean"))}
        RESULTS.put([student, method, "test", str(seed)], result)


def print_table() -> None:
    results = RESULTS.read()
    print(f"The teacher scores {results['teacher']:.3f}.")
    for student in STUDENTS:
        for method, found in results.get(student, {}).items():
            if runs := list(found.get("test", {}).values()):
                start, end = pandas.DataFrame(runs)[["start", "end"]].mean()
                share = (end - start) / (results["teacher"] - start)
                print(f"{student}, {method}: {start:.3f} to {end:.3f}, {share:.0%} of the gap, {len(runs)} seed(s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("students", nargs="*", metavar="STUDENT", help=" or ".join(STUDENTS))
    parser.add_argument("--data", type=Path, help="the folder of the public data")
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0])
    parser.add_argument("--core", type=int, default=0)
    options = parser.parse_args()
    os.sched_setaffinity(0, {options.core})
    for student in options.students:
        write_inputs(TASK, options.data)
        make_teacher()
        for method in SIZES:
            measure(student, method, options.seeds)
    print_table()


if __name__ == "__main__":
    main()
