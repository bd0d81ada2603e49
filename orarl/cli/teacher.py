"""`orarl teacher generate`: a teacher's greedy answers, as a file of demonstrations.

Answers go to OUT.partial as they come, and that becomes OUT at the end. So a file that trains is whole, and the same
command goes on after an interruption.
"""

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from orarl.data.demonstrations import FORMAT, FORMAT_KEY, Messages, read_prompts
from orarl.errors import OraRLError


def run_generate(options: argparse.Namespace) -> None:
    out: Path = options.out
    if out.suffix.lower() != ".jsonl":
        raise OraRLError(f"--out must end in .jsonl, not {out.name}.")
    prompts = [prompt for path in options.data for prompt in read_prompts(path, options.prompt_key)]
    if not prompts:
        raise OraRLError(f"There is no prompt in {', '.join(map(str, options.data))}.")
    stamp = {FORMAT_KEY: FORMAT, "origin": options.origin, "teacher": options.teacher, "max_tokens": options.max_tokens}
    stamp["chat_template_kwargs"] = json.dumps(options.chat_template_kwargs, sort_keys=True)

    partial, lock = out.with_name(f"{out.name}.partial"), out.with_name(f"{out.name}.lock")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                if not out.exists():
                    _answer_the_rest(partial, prompts, stamp, options)
                    partial.rename(out)
                elif len(_own_rows(out, out.read_bytes().splitlines(), prompts, stamp)) < len(prompts):
                    raise OraRLError(
                        f"{out} answers only some of these prompts. To add the rest, rename it to {partial}."
                    )
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise OraRLError(f"Another command is writing {out}.") from None
    except OSError as error:
        raise OraRLError(f"Cannot write {out}: {error}") from None

    cut = sum(not row["finished"] for row in _own_rows(out, out.read_bytes().splitlines(), prompts, stamp))
    print(f"{out} holds {len(prompts)} answers. Train on it with ++algorithm.orarl.offline.path={out}")
    if cut:
        print(f"--max-tokens {options.max_tokens} cut off {cut} of them. They will train without an end of turn.")


def _answer_the_rest(
    partial: Path, prompts: list[tuple[str, Messages]], stamp: dict[str, Any], options: argparse.Namespace
) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise OraRLError("This command needs transformers. Run: pip install transformers accelerate")
    from orarl.integrations.greedy import GreedyModel

    content = partial.read_bytes() if partial.exists() else b""
    whole_lines = content[: content.rfind(b"\n") + 1]  # a kill may have torn the last one
    done = len(_own_rows(partial, whole_lines.splitlines(), prompts, stamp))
    model = GreedyModel(options.teacher, options.chat_template_kwargs, options.max_tokens, options.trust_remote_code)
    for where, messages in tqdm(prompts[done:], "Checking prompts", delay=5):
        model.encode(messages, where)

    with partial.open("ab") as file, tqdm(total=len(prompts), initial=done, unit=" answers", file=sys.stderr) as bar:
        file.truncate(len(whole_lines))
        for start in range(done, len(prompts), options.batch_size):
            batch = prompts[start : start + options.batch_size]
            answers = model.answer([model.encode(messages, where) for where, messages in batch])
            for (_, messages), answer in zip(batch, answers, strict=True):
                row = {"prompt": messages, "response": answer.text, "finished": answer.finished, **stamp}
                file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
            bar.update(len(batch))


def _own_rows(
    path: Path, lines: list[bytes], prompts: list[tuple[str, Messages]], stamp: dict[str, Any]
) -> list[dict[str, Any]]:
    """The rows of an earlier run of this very command. Anything else in the file is an error, and stays there."""
    rows = []
    for number, line in enumerate(lines):
        try:
            row = dict(json.loads(line))
        except (TypeError, ValueError):
            row = {}
        expected = {**stamp, "prompt": prompts[number][1] if number < len(prompts) else None}
        if different := [key for key, value in expected.items() if row.get(key) != value]:
            reason = "is not an answer" if FORMAT_KEY in different else f"has another {different[0]}"
            raise OraRLError(
                f"{path}, line {number + 1} {reason}, so this command did not write it. Choose another --out, or "
                "remove that file."
            )
        rows.append(row)
    return rows
