"""Runs `orarl teacher generate`, which writes a teacher's responses as oracles or as demonstrations."""

import argparse
import json
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from orarl.cli.shared_flags import choose_temperature, connect
from orarl.cli.solutions import as_override, write_solutions
from orarl.cli.terminal import show
from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.models.response_form import ResponseForm, ThinkBlock
from orarl.samples.demonstrations import FORMAT, read_prompts
from orarl.samples.sample import FORMAT_KEY, digest
from orarl.toolkit.check.judge import ResponseLimit
from orarl.toolkit.generate.answers import (
    Answer,
    Answerer,
    Chat,
    Key,
    PromptRefused,
    derive_seed,
    sole_writer,
    write_answers,
)
from orarl.toolkit.generate.chat_server import fit_reasoning

_TEMPERATURE_OF_SEVERAL = 0.7
_WEIGHT = 0.15  # of the demonstrations' term, as in the preset `anchored`
# These flags mean nothing to a file of demonstrations.
_ONLY_FOR_SOLUTIONS = (
    *("samples", "reward", "register", "reward_name", "reward_kwargs", "full_score", "max_response_length"),
    *("replace_oracles", "image_key", "video_key", "trainer", "answer_key", "image_dir", "format_prompt"),
)


def run_generate(options: argparse.Namespace) -> int:
    writes_solutions = options.out.suffix == ".parquet"
    _check_flags(options, writes_solutions)
    options.temperature = choose_temperature(options, _TEMPERATURE_OF_SEVERAL)

    limit = None
    if options.student:
        most_tokens = options.max_response_length or sys.maxsize
        limit = ResponseLimit(options.student, most_tokens, options.student_template_kwargs, options.trust_remote_code)
    teacher = _open_teacher(options, writes_solutions)
    if writes_solutions:
        return write_solutions(options, teacher, limit)
    return _write_demonstrations(options, teacher, limit.form if limit else None)


def _check_flags(options: argparse.Namespace, writes_solutions: bool) -> None:
    if not writes_solutions:
        if options.out.suffix.lower() != ".jsonl":
            raise OraRLError(
                f"--out must end in .jsonl (demonstrations) or .parquet (training data), not {options.out.name}."
            )
        for name in _ONLY_FOR_SOLUTIONS:
            if getattr(options, name) != options.default_of(name):
                raise OraRLError(
                    f"--{name.replace('_', '-')} is for solutions that become oracles, which need --out FILE.parquet. "
                    f"{options.out} would hold demonstrations, which are one unscored response to each text prompt."
                )
    elif options.origin != "teacher":
        raise OraRLError("--origin names demonstrations, which need --out FILE.jsonl.")
    if (options.max_response_length or options.student_template_kwargs) and not options.student:
        raise OraRLError("--max-response-length and --student-template-kwargs describe a student. Add --student MODEL.")
    if options.api_key_env is not None and not options.server:
        raise OraRLError("--api-key-env holds the key of a server. Add --server URL.")


def _open_teacher(options: argparse.Namespace, writes_solutions: bool) -> Answerer:
    if options.server:
        # A response that will be fitted to a student keeps both tags, whatever the teacher's own template writes.
        is_fitted = writes_solutions or options.student
        return connect(options, options.teacher, options.temperature, ThinkBlock.ABSENT if is_fitted else None)

    from orarl.toolkit.generate.local_model import LocalModel  # It loads torch, which a server's client does not need.

    settings = options.chat_template_kwargs, options.max_tokens, options.trust_remote_code
    return LocalModel(
        options.teacher,
        "teacher",
        *settings,
        skips_special_tokens=writes_solutions,
        temperature=options.temperature,
    )


@dataclass(frozen=True)
class _FittedTeacher:
    """Answers as the teacher does, with the think tags that the student's chat template expects."""

    teacher: Answerer
    form: ResponseForm

    def check(self, chat: Chat) -> None:
        self.teacher.check(chat)

    def stream(self, waiting: deque[tuple[Key, Chat]], size: int) -> Iterator[tuple[Key, Answer | PromptRefused]]:
        for key, outcome in self.teacher.stream(waiting, size):
            if isinstance(outcome, Answer):
                outcome = outcome._replace(response=fit_reasoning(*outcome, self.form))
            yield key, outcome


def _write_demonstrations(options: argparse.Namespace, teacher: Answerer, form: ResponseForm | None) -> int:
    prompts = [prompt for path in options.data for prompt in read_prompts(path, options.prompt_key)]
    if not prompts:
        raise OraRLError(f"There is no prompt in {', '.join(map(str, options.data))}.")
    # A prompt that the data repeats gets a seed for each of its places, and so several responses.
    chats = [
        Chat(where, messages, derive_seed(options.seed, digest(messages), position))
        for position, (where, messages) in enumerate(prompts)
    ]
    stamp = {FORMAT_KEY: FORMAT, "origin": options.origin, "teacher": options.teacher, "max_tokens": options.max_tokens}
    stamp["chat_template_kwargs"] = json.dumps(options.chat_template_kwargs, sort_keys=True)
    # Greedy answers for no particular student have none of these fields.
    stamp["temperature"] = options.temperature or None
    stamp["seed"] = options.seed if options.temperature else None
    stamp["think_block"] = form.block.value if form else None
    known = [{**stamp, "prompt": chat.messages} for chat in chats]
    if form is not None:
        teacher = _FittedTeacher(teacher, form)
    with sole_writer(options.out):
        written = write_answers(options.out, chats, known, teacher, options.batch_size, may_lack_some=True)

    rows = [record for record in written.records if record is not None]
    lines = [f"{options.out} holds {len(rows)} answers."]
    if written.stored:
        lines.append(f"{written.stored} of them are from an earlier command. For new ones, choose another --out.")
    if cut := sum(not row["finished"] for row in rows):
        lines.append(
            f"--max-tokens {options.max_tokens} cut off {cut} of them. They will train without an end of turn."
        )
    overrides = f"{as_override(f'++{PREFIX}.offline.path', options.out)} ++{PREFIX}.offline.weight={_WEIGHT}"
    show([*lines, f"Train on it by adding these to your verl command: {overrides}"])
    if written.refusals:
        show([f"orarl: {written.describe_refusals()}"], sys.stderr)
    return 1 if written.refusals else 0
