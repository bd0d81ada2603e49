"""Times the alignment of two real tokenizers on long responses, beside the student's passes over the same tokens."""

import argparse
import math
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from learning_inputs import PRETRAINED
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.models.passes.packing import TokenRow
from orarl.teachers.translation import Gap, Translator

_TEACHER = "openai-community/gpt2"
_PIECE = 1024  # The passes are timed on so few tokens, where attention costs least, and then scaled up.


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    student, teacher = (
        SimpleNamespace(tokenizer=AutoTokenizer.from_pretrained(name), generation_config=None)
        for name in (PRETRAINED, _TEACHER)
    )
    translator = Translator(student, teacher, {}, math.inf)
    text = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    tokens = torch.tensor(student.tokenizer.backend_tokenizer.encode(text).ids * 4)
    seconds = {}
    for length in (8192, 81920):
        row, times = TokenRow(tokens[:8], tokens[:length]), []
        for _ in range(5):
            start = time.perf_counter()
            translation = translator.translate(row, [0])
            translation.sum_by_chunk(torch.zeros(len(translation.row.response)))
            gaps = translation.find_gaps(torch.ones(length, dtype=torch.bool))
            times.append(time.perf_counter() - start)
        seconds[length] = sorted(times)[2]
        judged = (gaps == Gap.NONE).float().mean()
        print(f"{length} tokens take {1000 * seconds[length]:.1f} ms, and the teacher judges {judged:.1%} of them.")

    model, piece = AutoModelForCausalLM.from_pretrained(PRETRAINED), tokens[None, :_PIECE]
    start = time.perf_counter()
    model(piece, labels=piece).loss.backward()
    passes = (time.perf_counter() - start) * 8192 / _PIECE
    print(f"Ten times the tokens take {seconds[81920] / seconds[8192]:.1f} times as long.")
    print(f"At 8192 tokens, that is {seconds[8192] / passes:.2%} of the student's forward and backward pass alone.")


if __name__ == "__main__":
    main()
