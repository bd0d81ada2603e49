"""Tokenizers unlike the tiny model's, and distillation across two tokenizers as its definition reads."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.tiny_model import END, make_teacher, make_tokenizer, response_log_probs, save_tiny_model

TEMPLATE = (
    "{% for message in messages %}<|go|>{{ message.role }}\n{{ message.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
)
SPECIAL = ["<|go|>", "<|stop|>"]
PAIRS = [(a, b) for a in string.ascii_letters for b in "aeiou0123"]


def spell(word):
    """The merges that build a word from its left."""
    return [(word[:end], word[end]) for end in range(1, len(word))]


def wrap(backend, template):
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[1], pad_token=SPECIAL[0], chat_template=template
    )


def make_byte_tokenizer(merges=PAIRS, template=TEMPLATE):
    """As Qwen's: bytes, which it first brings into a normal form."""
    tokens = dict.fromkeys([*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)])
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, list(merges)))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder, backend.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    return wrap(backend, template)


def make_piece_tokenizer(merges=()):
    """As Llama 2's: a mark for spaces, which also starts a text, and bytes for the characters that it lacks."""
    tokens = [
        *SPECIAL,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "\u2581",
        *string.ascii_letters,
        *map("".join, merges),
    ]
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, list(merges), byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return wrap(backend, TEMPLATE)


def make_foreign_teacher():
    return make_teacher(vocab_size=len(make_byte_tokenizer()), eos_token_id=1)


def save_foreign_teacher(folder):
    return save_tiny_model(folder, make_foreign_teacher(), make_byte_tokenizer())


def plain_opd_loss(rows, student_log_probs, temperature):
    """Return OPD of the tiny model's rows under the foreign teacher, and its number of tokens. All text is ASCII."""
    ours, theirs, teacher, terms = make_tokenizer(), make_byte_tokenizer(), make_foreign_teacher().double(), []
    for row in rows:
        question = ours.decode(row["prompts"], skip_special_tokens=True)
        prompt = theirs.encode(f"<|go|>user\n{question}<|stop|><|go|>assistant\n")
        is_finished = row["responses"][-1] == END
        words = ours.convert_ids_to_tokens(row["responses"][: len(row["responses"]) - is_finished])
        ids = theirs.encode("".join(words))
        pieces = [theirs.decode([id_]) for id_ in ids]
        if is_finished:
            words, pieces, ids = [*words, "$"], [*pieces, "$"], [*ids, 1]
        student, taught = student_log_probs(row), response_log_probs(teacher, prompt, ids, temperature).detach()
        chunks, i, j = [], 0, 0
        while i < len(words):
            a, b = i + 1, j + 1
            while (left := len("".join(words[:a]))) != (right := len("".join(pieces[:b]))):
                a, b = (a + 1, b) if left < right else (a, b + 1)
            chunks.append((student[i:a], taught[j:b]))
            i, j = a, b
        for own, others in chunks[: len(chunks) - (not is_finished)]:
            if max(len(own), len(others)) <= 6:
                advantage = (others.sum() / own.sum() - 1) * own
                terms.append(-advantage.detach().clamp(-10, 10) * own)
    return torch.cat(terms).mean(), sum(map(len, terms))
