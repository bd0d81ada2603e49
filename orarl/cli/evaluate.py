"""Runs `orarl eval`, which scores predictions, or first has a model make them."""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orarl.cli.shared_flags import choose_temperature, connect, load_reward
from orarl.cli.terminal import show, table
from orarl.errors import OraRLError
from orarl.integrations.launch.local_run import make_room
from orarl.integrations.verl_plugin.checkpoints import CONFIGS, find_actor
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.host_layouts import Keys
from orarl.samples.sample import FORMAT_KEY, digest
from orarl.tasks.registry import TASKS
from orarl.toolkit.check.judge import ResponseLimit
from orarl.toolkit.evaluate.measures import CONFIDENCE, LENIENT, Estimate, Measures
from orarl.toolkit.evaluate.predictions import (
    FORMAT,
    IN_THINK_BLOCK,
    QUESTION,
    Prediction,
    read_predictions,
    read_questions,
)
from orarl.toolkit.generate.answers import derive_seed, read_own_records, sole_writer, write_answers
from orarl.training.run_record import FILE, RunRecord

if TYPE_CHECKING:  # These load torch, which scoring a file of predictions does not need.
    from orarl.toolkit.generate.chat_server import ChatServer
    from orarl.toolkit.generate.local_model import LocalModel

Remarks = Callable[[], Mapping[str, Any]]
Results = Mapping[str, Mapping[str, Estimate]]
_WEIGHTS = (".safetensors", ".bin", ".pt")
_MAX_TOKENS = 1024


def _follow_the_run(options: argparse.Namespace, run: RunRecord) -> None:
    """Give the flags that were left out the values with which the run validated, so that the two scores agree."""
    options.dtype, options.max_tokens = options.dtype or run.dtype, options.max_tokens or run.max_tokens
    options.chat_template_kwargs = run.template_options | options.chat_template_kwargs
    if options.reward is None and run.reward is not None:
        options.reward, options.reward_name = run.reward, run.reward_name
        if lacking := set(run.reward_arguments) - options.reward_kwargs.keys():
            raise OraRLError(f"The run gave its reward function {', '.join(sorted(lacking))}. Add --reward-kwargs.")
        if not (run.reward.startswith("pkg://") or os.path.isfile(run.reward)):
            raise OraRLError(f"The run's reward function {run.reward} is not on this machine. Name it with --reward.")
    reward = f", and scoring with {options.reward}" if options.reward else ""
    show([f"Answering in {options.dtype or run.precision} precision with up to {options.max_tokens} tokens{reward}."])


def _predict(options: argparse.Namespace, reward: RewardFunction, actor: Path | None) -> tuple[list[Prediction], str]:
    """Have the model answer, and write a file of predictions. Also say which prompts got no answer, if any."""
    options.max_tokens = options.max_tokens or _MAX_TOKENS
    temperature = choose_temperature(options, of_several=1.0)
    questions = read_questions(options.data, Keys(options.prompt_key, options.image_key, options.video_key))
    # A task that nothing can score must show before any answer is paid for.
    Measures(reward).add({q.fields["data_source"]: q.answered("") for q in questions}.values())
    model, weights, remarks = (
        _open_server(options, temperature) if options.server else _open_model(options, actor, temperature)
    )

    # Every prediction records these, so that a later command never goes on with another model's answers.
    stamp = {"model": str(actor or options.model), "max_tokens": options.max_tokens}
    stamp |= {"chat_template_kwargs": json.dumps(options.chat_template_kwargs, sort_keys=True), **weights}
    if temperature:
        stamp |= {"temperature": temperature, "seed": options.seed, "samples": options.samples}
    fingerprint = digest([stamp, [question.fields for question in questions]])
    out = options.out or Path("outputs/eval", f"{options.data[0].stem}-{fingerprint}.jsonl")
    stamp = {FORMAT_KEY: FORMAT, "think_block": None, "temperature": None, **stamp}

    asked = [
        (number, question, attempt) for number, question in enumerate(questions) for attempt in range(options.samples)
    ]
    chats = [q.chat._replace(seed=derive_seed(options.seed, str(number), attempt)) for number, q, attempt in asked]
    is_numbered = options.samples > 1
    known = [stamp | q.fields | ({QUESTION: n, "attempt": attempt} if is_numbered else {}) for n, q, attempt in asked]
    with sole_writer(out):
        # The model behind a name may have changed since, so a finished command's answers are not used.
        if out.exists():
            read_own_records(out, known, {})
            show([f"The earlier answers have moved to {make_room(out.parent, [out.name])}."])
        written = write_answers(out, chats, known, model, options.batch_size, remark=remarks)

    rows = [record or {"response": "", "finished": True} for record in written.records]
    message = "" if written.refusals else f"{out} holds the {len(rows)} answers. "
    if written.stored:
        message += f"{written.stored} came from an unfinished run of this command. "
    if cut := sum(not row["finished"] for row in rows):
        message += f"--max-tokens {options.max_tokens} cut off {cut}."
    show([message.strip()])
    predictions = [
        question.answered(row["response"], bool(row.get(IN_THINK_BLOCK)), str(number))
        for (number, question, _), row in zip(asked, rows, strict=True)
    ]
    return predictions, written.describe_refusals() if written.refusals else ""


def _open_server(options: argparse.Namespace, temperature: float) -> tuple["ChatServer", dict[str, str], Remarks]:
    """Return the model, the fields that identify it, and a function that gives further ones after an answer."""
    if options.dtype:
        raise OraRLError("--dtype is for a local model. A server has its own.")
    block, identity = None, {"weights": digest(options.server)}
    if options.tokenizer:
        limit = ResponseLimit(options.tokenizer, sys.maxsize, options.chat_template_kwargs, options.trust_remote_code)
        block = limit.form.block
        identity["think_block"] = block.value
    server = connect(options, options.model, temperature, block)
    served = {"served_weights": root} if (root := server.find_weights()) else {}
    return server, identity, lambda: served | ({IN_THINK_BLOCK: True} if server.opens_think_block() else {})


def _open_model(
    options: argparse.Namespace, actor: Path | None, temperature: float
) -> tuple["LocalModel", dict[str, str], Remarks]:
    from orarl.toolkit.export import load_checkpoint
    from orarl.toolkit.generate.local_model import LocalModel

    if options.tokenizer:
        raise OraRLError("--tokenizer describes the model behind --server. A local model has its own.")
    name = os.path.expanduser(options.model)
    model = LocalModel(
        str(actor / CONFIGS) if actor else name,
        "model",
        options.chat_template_kwargs,
        options.max_tokens,
        options.trust_remote_code,
        skips_special_tokens=True,
        temperature=temperature,
        precision=options.dtype,
        load_weights=functools.partial(load_checkpoint, actor) if actor else None,
    )
    remarks = {"dtype": options.dtype or "auto"} | ({IN_THINK_BLOCK: True} if model.opens_think_block() else {})
    return model, {"weights": digest(_describe_files(actor or Path(name)))}, lambda: remarks


def _describe_files(folder: Path) -> list[Any]:
    """Return the name, size and time of each file of weights, so that new weights in a folder get new answers."""
    files = sorted(path for path in folder.iterdir() if path.suffix in _WEIGHTS) if os.path.isdir(folder) else []
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def run_eval(options: argparse.Namespace) -> int:
    given = {name for name in ("predictions", "model", "data") if getattr(options, name)}
    if given not in ({"predictions"}, {"model", "data"}):
        raise OraRLError("Give either --predictions FILE, or --model MODEL and --data FILE.")
    if options.predictions and options.samples > 1:
        raise OraRLError(
            f"--samples is for --model. In a file, give the responses to one question the same {QUESTION}."
        )
    actor = find_actor(options.model) if options.model and not options.server else None
    unanswered = ""
    with contextlib.redirect_stdout(sys.stderr):  # a reward function may print
        if actor is not None and (record := RunRecord.load(actor / FILE)) is not None:
            _follow_the_run(options, record)
        reward = load_reward(options)
        measures = Measures(reward, options.lenient, options.full_score)
        for path in options.predictions or ():
            measures.add(read_predictions(path, options.decimal_mark))
        if options.model:
            predictions, unanswered = _predict(options, reward, actor)
            measures.add(predictions)
    results = measures.estimate()
    if not results:
        raise OraRLError(f"There is no prediction in {', '.join(map(str, options.predictions))}.")

    notes = [f"{task}: {TASKS[task].unmeasured}" for task in results if task in TASKS and TASKS[task].unmeasured]
    for task, found in measures.unusable.describe().items():
        notes.append(f"{task}: {found['rows']} unusable annotation(s) score 0. For example, {found['examples'][0]}.")
    if options.lenient:
        strict = [task for task, metrics in results.items() if not any(name.startswith(LENIENT) for name in metrics)]
        notes += [f"{task}: only the built-in tasks have a lenient reading." for task in strict]
    show([json.dumps(_as_fractions(results), indent=2)] if options.json else _describe(results, options.lenient))
    if unanswered:
        notes.append(f"orarl: These scores count each missing answer as an empty one. {unanswered}")
    if notes:
        show(notes, sys.stderr)
    return 1 if unanswered else 0


def _as_fractions(results: Results) -> dict[str, dict[str, float]]:
    fractions: dict[str, dict[str, float]] = {task: {} for task in results}
    for task, metrics in results.items():
        for name, estimate in metrics.items():
            fractions[task] |= {name: estimate.mean, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return fractions


def _describe(results: Results, has_lenient: bool) -> Iterator[str]:
    def cells(estimate: Estimate | None) -> list[str]:
        return [f"{estimate.mean:.3f}", f"{estimate.low:.3f} to {estimate.high:.3f}"] if estimate else ["", ""]

    interval = f"{CONFIDENCE:.0%} interval"
    header = ["task", "metric", "value", interval, "rows", *(["lenient", interval] if has_lenient else [])]
    rows = [
        [task, name, *cells(estimate), estimate.rows, *(cells(metrics.get(LENIENT + name)) if has_lenient else [])]
        for task, metrics in results.items()
        for name, estimate in metrics.items()
        if not name.startswith(LENIENT)
    ]
    return table(header, rows)
