"""Runs `orarl teacher generate`, which writes a teacher's greedy answers as a file of demonstrations."""

import argparse
import json

from orarl.data.demonstrations import FORMAT, read_prompts
from orarl.data.schema import FORMAT_KEY
from orarl.errors import OraRLError
from orarl.inference.answers import Chat, write_answers
from orarl.inference.local_model import LocalModel


def run_generate(options: argparse.Namespace) -> int:
    chats = [Chat(*prompt) for path in options.data for prompt in read_prompts(path, options.prompt_key)]
    if not chats:
        raise OraRLError(f"There is no prompt in {', '.join(map(str, options.data))}.")
    stamp = {FORMAT_KEY: FORMAT, "origin": options.origin, "teacher": options.teacher, "max_tokens": options.max_tokens}
    stamp["chat_template_kwargs"] = json.dumps(options.chat_template_kwargs, sort_keys=True)
    settings = options.chat_template_kwargs, options.max_tokens, options.trust_remote_code
    teacher = LocalModel(lambda: options.teacher, "teacher", *settings, skips_special_tokens=False)
    known = [{**stamp, "prompt": chat.messages} for chat in chats]
    rows = write_answers(options.out, chats, known, teacher, options.batch_size)

    print(f"{options.out} holds {len(rows)} answers. Train on it with ++algorithm.orarl.offline.path={options.out}")
    if cut := sum(not row["finished"] for row in rows):
        print(f"--max-tokens {options.max_tokens} cut off {cut} of them. They will train without an end of turn.")
    return 0
