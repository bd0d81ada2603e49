"""Runs `orarl teacher generate`, which writes a teacher's responses as oracles or as demonstrations."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from orarl.cli.servers import connect
from orarl.cli.solutions import write_solutions
from orarl.data.demonstrations import FORMAT, read_prompts
from orarl.data.schema import FORMAT_KEY
from orarl.errors import OraRLError
from orarl.inference.answers import Answer, Answerer, Chat, StreamingAnswerer, write_answers
from orarl.inference.chats import derive_seed, digest
from orarl.inference.reasoning import fit_reasoning
from orarl.models.response_form import ResponseForm, ThinkBlock
from orarl.oracles.judge import ResponseLimit

_TEMPERATURE_OF_SEVERAL = 0.7
# The flags that mean nothing to a file of demonstrations, with their defaults.
_ONLY_FOR_SOLUTIONS: dict[str, object] = {
    "samples": 1,
    "reward": None,
    "register": [],
    "reward_name": "compute_score",
    "reward_kwargs": {},
    "full_score": 1,
    "max_response_length": None,
    "replace_oracles": False,
    "image_key": "images",
    "video_key": "videos",
    "trainer": None,
    "answer_key": None,
    "image_dir": None,
    "format_prompt": None,
}


def run_generate(options: argparse.Namespace) -> int:
    writes_solutions = options.out.suffix == ".parquet"
    _check_flags(options, writes_solutions)
    if options.temperature is None:
        options.temperature = _TEMPERATURE_OF_SEVERAL if options.samples > 1 else 0.0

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
        for name, default in _ONLY_FOR_SOLUTIONS.items():
            if getattr(options, name) != default:
                raise OraRLError(
                    f"--{name.replace('_', '-')} is for solutions that become oracles, which need --out FILE.parquet. "
                    f"{options.out} would hold demonstrations, which are one unscored response to each text prompt."
                )
    elif options.origin != "teacher":
        raise OraRLError("--origin names demonstrations, which need --out FILE.jsonl.")
    if options.samples > 1 and options.temperature == 0:
        raise OraRLError(f"At --temperature 0, all of the --samples {options.samples} would be the same response.")
    if (options.max_response_length or options.student_template_kwargs) and not options.student:
        raise OraRLError("--max-response-length and --student-template-kwargs describe a student. Add --student MODEL.")
    if options.api_key_env is not None and not options.server:
        raise OraRLError("--api-key-env holds the key of a server. Add --server URL.")


def _open_teacher(options: argparse.Namespace, writes_solutions: bool) -> StreamingAnswerer:
    if options.server:
        # A response that will be fitted to a student keeps both tags, whatever the teacher's own template writes.
        is_fitted = writes_solutions or options.student
        return connect(options, options.teacher, options.temperature, ThinkBlock.ABSENT if is_fitted else None)

    from orarl.inference.local_model import LocalModel  # It loads torch, which a server's client does not need.

    settings = options.chat_template_kwargs, options.max_tokens, options.trust_remote_code
    return LocalModel(
        lambda: options.teacher,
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

    def answer(self, chats: Sequence[Chat]) -> list[Answer]:
        answers = self.teacher.answer(chats)
        return [Answer(fit_reasoning(text, finished, self.form), finished) for text, finished in answers]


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
    rows = write_answers(options.out, chats, known, teacher, options.batch_size)

    print(f"{options.out} holds {len(rows)} answers. Train on it with ++algorithm.orarl.offline.path={options.out}")
    if cut := sum(not row["finished"] for row in rows):
        print(f"--max-tokens {options.max_tokens} cut off {cut} of them. They will train without an end of turn.")
    return 0
