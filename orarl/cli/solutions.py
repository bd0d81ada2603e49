"""Runs `orarl teacher generate --out FILE.parquet`, which adds a teacher's solutions to training data as oracles."""

import argparse
import contextlib
import functools
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orarl.cli.data import VERL_RESPONSE_LENGTH, read_as_easyr1
from orarl.cli.shared_flags import load_reward
from orarl.cli.terminal import show
from orarl.errors import OraRLError, import_extra
from orarl.integrations.launch.local_run import quote
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.host_layouts import EASYR1, Keys, has_layout
from orarl.samples.records import Record
from orarl.samples.sample import Sample, as_text, is_prepared, lookup
from orarl.toolkit.check.judge import ResponseLimit
from orarl.toolkit.generate.answers import Answerer, Chat, read_chats, sole_writer
from orarl.toolkit.generate.oracle_column import Place, TrainingData, was_written_here
from orarl.toolkit.generate.response_log import ResponseLog, Sampling
from orarl.toolkit.generate.solutions import Problem, SolutionJudge, SolutionSearch

# These flags have the same meanings and defaults in `orarl data check`.
_FLAGS_OF_THE_CHECK = (
    *("trainer", "reward", "reward_name", "reward_kwargs", "full_score", "prompt_key", "image_key", "video_key"),
    *("answer_key", "image_dir", "trust_remote_code"),
)

_Inputs = tuple[RewardFunction, list[tuple[Chat, Sample]], Place]


def write_solutions(options: argparse.Namespace, teacher: Answerer, limit: ResponseLimit | None) -> int:
    """Write the training data and print what became of its rows. `limit` describes the student."""
    out = options.out
    log_path = out.with_suffix(".responses.jsonl")
    _check_paths(options.data, out, log_path)
    with contextlib.redirect_stdout(sys.stderr), sole_writer(out):  # A reward function may print.
        reward, rows, place = _read_inputs(options)
        data = TrainingData(options.data, place)
        with_oracle = {position for position, (_, sample) in enumerate(rows) if _has_oracle(sample)}
        problems = [
            Problem(position, chat, sample)
            for position, (chat, sample) in enumerate(rows)
            if options.replace_oracles or position not in with_oracle
        ]
        if not problems:
            raise OraRLError(f"All {len(rows)} rows have an oracle already. To solve them, add --replace-oracles.")
        judge = SolutionJudge(reward, options.full_score, limit)
        for problem in {str(problem.sample.get("data_source")): problem for problem in problems}.values():
            judge.check(problem.sample, problem.chat.where)

        template_options = json.dumps(options.chat_template_kwargs, sort_keys=True)
        seed = options.seed if options.temperature else 0  # A greedy response is the same under any seed.
        sampling = Sampling(options.teacher, template_options, options.max_tokens, options.temperature, seed)
        search = SolutionSearch(judge, ResponseLog(log_path, sampling), options.samples)
        search.run(problems, teacher, options.batch_size)
        if search.solutions:
            data.write(out, {position: solution.text for position, solution in search.solutions.items()})

    responses = list(_describe_responses(search, judge, log_path))
    if not search.solutions:
        show([f"orarl: None of the {len(problems)} rows was solved, so {out} was not written.", *responses], sys.stderr)
        return 1
    show([*_describe_rows(options, search, len(rows), with_oracle, place), *responses])
    show(_describe_next_steps(options, search, place))
    return 0


def _check_paths(data: list[Path], out: Path, log_path: Path) -> None:
    """Raise unless the inputs are training data, and writing would replace nothing but this command's own output."""
    for path in data:
        if path.suffix.lower() not in (".parquet", ".json", ".jsonl"):
            raise OraRLError(f"Training data is .parquet, .json or .jsonl, not {path}. Run orarl data prepare on it.")
        if path.exists() and any(written.exists() and written.samefile(path) for written in (out, log_path)):
            raise OraRLError(f"The output would replace the input {path}. Choose another --out.")
    if out.exists() and not was_written_here(out):
        raise OraRLError(f"{out} exists, and this command did not write it. Move it, or choose another --out.")
    if out.exists() and not log_path.exists():
        raise OraRLError(f"{out} exists without {log_path}, so its solutions would be lost. Choose another --out.")


def _read_inputs(options: argparse.Namespace) -> _Inputs:
    keys = Keys(options.prompt_key, options.image_key, options.video_key)
    trainer = options.trainer or (EASYR1 if has_layout(options.data[0]) else "verl")
    reward, rows, place = _read_for_easyr1(options, keys) if trainer == EASYR1 else _read_for_verl(options, keys)
    for chat, sample in rows:
        if not isinstance(sample.get("extra_info"), dict | None):
            raise OraRLError(f"{chat.where}: its `extra_info` is not an object, so it cannot hold an oracle.")
    return reward, rows, place


def _read_for_verl(options: argparse.Namespace, keys: Keys) -> _Inputs:
    if options.answer_key or options.image_dir or options.format_prompt:
        raise OraRLError("--answer-key, --image-dir and --format-prompt are EasyR1's settings. Add --trainer easyr1.")
    hint = "For EasyR1's layout, add --trainer easyr1. For raw annotations, run `orarl data prepare` first."
    rows = [row for path in options.data for row in _read_file(path, keys, hint)]
    return load_reward(options), rows, Place.VERL


def _read_for_easyr1(options: argparse.Namespace, keys: Keys) -> _Inputs:
    if options.reward in (None, "orarl") and not all(map(has_layout, options.data)):
        raise OraRLError(
            "Name the run's reward function with --reward FILE.py:NAME. For orarl's tasks, first write the data with "
            "`orarl data prepare --trainer easyr1`."
        )
    reward, open_file = read_as_easyr1(options, keys, options.data[0])
    format_prompt = _load_format_prompt(options.format_prompt)

    def read_formatted(read: Callable[[Record], Any], record: Record) -> Any:
        sample = read(record)
        return sample | {"prompt": [{"role": "user", "content": format_prompt(sample["prompt"][0]["content"])}]}

    hint = "`orarl data check --trainer easyr1` lists all such rows."
    rows = []
    for path in options.data:
        rows += _read_file(path, Keys(), hint, functools.partial(read_formatted, open_file(path)))
    # The run reads the column that packs the annotation only if it scores with our tasks.
    if not is_prepared(rows[0][1]):
        return reward, rows, Place.EASYR1
    if options.format_prompt:
        raise OraRLError("A run on orarl's tasks uses no data.format_prompt. Leave out --format-prompt.")
    return reward, rows, Place.EASYR1_PREPARED


def _read_file(
    path: Path, keys: Keys, hint: str, as_sample: Callable[[Record], Any] | None = None
) -> list[tuple[Chat, Sample]]:
    """Return the file's chats, each with only those fields of its sample that a reward function gets."""
    rows: list[tuple[Chat, Sample]] = [
        (chat, {name: sample.get(name) for name in ("data_source", "reward_model", "extra_info")})
        for chat, sample in read_chats(path, keys, hint, as_sample)
    ]
    if not rows:
        raise OraRLError(f"{path} has no row.")
    return rows


def _load_format_prompt(path: Path | None) -> Callable[[str], str]:
    """Return a function that wraps a problem as EasyR1's data set does."""
    if path is None:
        return lambda problem: problem
    jinja = import_extra("jinja2", "report", "--format-prompt")
    try:
        template = jinja.Template(path.read_text(encoding="utf-8").strip())
    except (OSError, UnicodeError, jinja.TemplateError) as error:
        raise OraRLError(f"Cannot read --format-prompt {path}: {error}") from None
    return lambda problem: template.render(content=problem)


def _has_oracle(sample: Sample) -> bool:
    return bool(as_text(lookup(sample, "extra_info.oracle")))


def _describe_rows(
    options: argparse.Namespace, search: SolutionSearch, total: int, with_oracle: set[int], place: Place
) -> Iterator[str]:
    solved = search.solutions.keys()
    yield f"{options.out} holds all {total} rows. The teacher solved {len(solved)}, whose oracles are in {place.value}."
    if replaced := len(with_oracle & solved):
        yield f"  {replaced} of these solutions replaced an oracle."
    if kept := len(with_oracle - solved):
        why = "the teacher found no solution" if options.replace_oracles else "--replace-oracles asks for these too"
        yield f"  {kept} row(s) keep the oracle that they had ({why})."
    if unsolved := total - len(with_oracle | solved):
        yield f"  {unsolved} row(s) have no solution, and train as before. A higher --samples tries them again."


def _describe_responses(search: SolutionSearch, judge: SolutionJudge, log_path: Path) -> Iterator[str]:
    yield f"The teacher wrote {search.new_responses} response(s), and {search.stored_responses} came from {log_path}."
    for flaw, found in search.rejections.describe().items():
        yield f"  {found['rows']} {flaw}. For example, {found['examples'][0]}."
    if search.refusals:
        yield f"The teacher refused {len(search.refusals)} prompt(s). For example, {search.refusals[0]}"
    if judge.saw_more_than_full_score:
        yield (
            f"A response scored {judge.highest_score:g}, above --full-score, so wrong ones may have been kept. "
            "Run the command again with the score of a right answer."
        )


def _describe_next_steps(options: argparse.Namespace, search: SolutionSearch, place: Place) -> Iterator[str]:
    overrides = f"algorithm.adv_estimator=orarl {as_override('data.train_files', options.out, place is Place.VERL)}"
    check = ["orarl", "data", "check", str(options.out)]
    for name in _FLAGS_OF_THE_CHECK:
        check += _as_flag(name, getattr(options, name), options.default_of(name))
    for path in options.register:
        check += ["--register", path]
    if options.student:
        longest = max(solution.tokens or 0 for solution in search.solutions.values())
        yield f"The longest solution takes {longest} tokens, and data.max_response_length must be at least that."
        length = options.max_response_length or max(longest, VERL_RESPONSE_LENGTH)
        check += ["--tokenizer", options.student, "--max-response-length", str(length)]
        check += _as_flag("chat_template_kwargs", options.student_template_kwargs, {})
    else:
        yield (
            "Not checked: whether the solutions fit the student's chat template and response limit. Run the command "
            "again with --student MODEL and --max-response-length N, which uses the stored responses."
        )
    yield f"Check it with: {shlex.join(check)}"
    yield f"Train on it by adding these to your {'verl' if place is Place.VERL else 'EasyR1'} command: {overrides}"


def as_override(key: str, path: Path, is_for_verl: bool = True) -> str:
    """Return the shell's word that sets a key to this path. Hydra reads verl's overrides, and YAML reads EasyR1's."""
    text = str(path)
    if not re.fullmatch(r"[\w./-]+", text, re.ASCII):
        text = quote(path) if is_for_verl else json.dumps(text.replace("${", "\\${"), ensure_ascii=False)
    return shlex.quote(f"{key}={text}")


def _as_flag(name: str, value: Any, default: Any) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value == default:
        return []
    if value is True:
        return [flag]
    return [flag, json.dumps(value) if isinstance(value, dict) else str(value)]
