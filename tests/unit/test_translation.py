"""How a teacher with another tokenizer reads a response, and which of the student's tokens it then judges."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orarl import OraRLError
from orarl.config import read_settings
from orarl.losses.opd import share_chunks
from orarl.models.passes.packing import TokenRow
from orarl.teachers.compatibility import check_teacher
from orarl.teachers.translation import Gap, Translator, describe_gaps
from orarl.training.distillation import Distillation
from tests.other_tokens import TEMPLATE, make_byte_tokenizer, make_foreign_teacher, make_piece_tokenizer, spell
from tests.tiny_model import make_model, make_tokenizer

BYTES = make_byte_tokenizer([*spell("able"), *spell("un"), *spell("characters")])
PIECES = make_piece_tokenizer([*spell("\u2581be"), *spell("lie")])
CHAT = [{"role": "user", "content": "Hi"}]


def model(tokenizer, config=None):
    return SimpleNamespace(tokenizer=tokenizer, generation_config=None, hf_config=config, processor=None)


TRANSLATORS = [Translator(model(a), model(b), {}, math.inf) for a, b in ((BYTES, PIECES), (PIECES, BYTES))]


def chunks_of(ids, student=BYTES, teacher=PIECES, context=math.inf, sampled=None):
    """Each chunk's text as the teacher reads it, its number of the student's tokens, and why it does not train."""
    translator = Translator(model(student), model(teacher), {}, context)
    found = translator.translate(TokenRow(torch.tensor([0]), torch.tensor(ids)), translator.encode_prompt(CHAT, ""))
    gaps, read = found.find_gaps(torch.tensor(sampled or [True] * len(ids))), found.row.response.numpy()
    lead = teacher.encode("a")[-1:]
    return [
        (teacher.decode([*lead, *read[found.teacher_chunks == n]])[1:], len(own), Gap(own[0].item()).name)
        for n in range(found.student_chunks[-1] + 1)
        if len(own := gaps[torch.from_numpy(found.student_chunks == n)])
    ]


def test_both_are_cut_where_they_have_covered_the_same_text_and_the_ends_of_the_turn_are_one_chunk():
    expected = [("un", 1), (" be", 3), ("lie", 3), ("v", 1), ("able", 1), ("<|stop|>", 1)]
    assert chunks_of([*BYTES.encode("un believable"), 1]) == [(*chunk, "NONE") for chunk in expected]


def test_a_character_that_spans_tokens_is_one_chunk_in_either_direction():
    expected = [("a", 1, "NONE"), ("\u732b", 3, "NONE"), ("<|stop|>", 1, "NONE")]
    assert chunks_of([*BYTES.encode("a\u732b"), 1]) == expected
    assert chunks_of([*PIECES.encode("a\u732b")[1:], 1], PIECES, BYTES) == expected


def test_a_student_s_unusual_tokens_are_judged_by_their_text():
    assert chunks_of([*BYTES.convert_tokens_to_ids(list("un")), 1], teacher=BYTES)[0] == ("un", 2, "NONE")


def test_text_that_the_teacher_normalises_stays_aligned():
    texts = [text for text, *_ in chunks_of([*PIECES.encode("e\u0301x")[1:], 1], PIECES, BYTES)]
    assert ("".join(texts), texts[-1]) == ("\xe9x<|stop|>", "<|stop|>")


@pytest.mark.parametrize(
    ("ids", "options", "gaps"),
    [
        ([*BYTES.encode("xcharacters"), 1], {}, ["NONE", "LONG", "NONE"]),
        ([*BYTES.encode("x\u732b")[:-1], *BYTES.encode("y"), 1], {}, ["NONE", *["UNREADABLE"] * 2, "NONE", "NONE"]),
        ([*BYTES.encode("x"), 5000, 1], {}, ["NONE", "UNREADABLE", "NONE"]),
        (BYTES.encode("xy"), {}, ["NONE", "CUT"]),
        ([*BYTES.encode("xlie"), 1], {"sampled": [True, True, False, False, True]}, ["NONE", "UNREADABLE", "NONE"]),
        ([*BYTES.encode("x"), 1, *BYTES.encode("y"), 1], {}, ["NONE"] * 4),
        ([*BYTES.encode("xy"), 1], {"context": 21}, ["NONE", "BEYOND", "BEYOND"]),
        ([1], {}, ["NONE"]),
    ],
    ids=["long", "invalid", "padding", "cut off", "a tool's output", "two turns", "context", "empty"],
)
def test_what_the_teacher_cannot_judge_does_not_train(ids, options, gaps):
    assert [gap for *_, gap in chunks_of(ids, **options)] == gaps


@given(st.sampled_from(TRANSLATORS), st.lists(st.integers(0, 320), min_size=1, max_size=30))
def test_any_tokens_give_chunks_in_order_that_leave_none_of_the_teacher_s_out(translator, ids):
    found = translator.translate(TokenRow(torch.tensor([5, 6]), torch.tensor(ids)), None)
    ours, theirs = found.student_chunks.tolist(), found.teacher_chunks.tolist()
    assert (len(ours), ours, theirs) == (len(ids), sorted(ours), sorted(theirs))
    assert {chunk for chunk in ours if not found.gaps[chunk]} <= set(theirs) <= set(ours)


@pytest.mark.parametrize("teacher_end", ["", "<think>\n"])
@pytest.mark.parametrize("student_end", ["", "<think>\n"])
def test_the_teacher_s_prompt_opens_a_think_block_exactly_if_the_student_s_does(student_end, teacher_end):
    student, teacher = (
        make_byte_tokenizer(template=f"{TEMPLATE}{{{{ {end!r} }}}}") for end in (student_end, teacher_end)
    )
    prompt = Translator(model(student), model(teacher), {}, math.inf).encode_prompt(CHAT, "")
    assert teacher.decode(prompt) == f"<|go|>user\nHi<|stop|><|go|>assistant\n{student_end}"


def test_a_chunk_s_advantages_sum_to_its_gap_even_where_the_student_is_sure():
    student, totals = torch.tensor([-1.0, -3, 0, 0, -0.5]), torch.tensor([-2.0, -2, -6, -6, -4])
    assert (share_chunks(student, totals, torch.tensor([0, 0, 1, 1, 2])) - student).tolist() == [0.5, 1.5, -3, -3, -3.5]


def test_a_step_in_which_few_tokens_train_names_the_commonest_cause():
    assert describe_gaps({Gap.NONE: 50, Gap.LONG: 50}) is describe_gaps({Gap.CUT: 10}) is None
    assert "only 40 of the step's 100 sampled tokens: 50 lie in chunks" in describe_gaps({0: 40, 1: 50, 2: 10})


def test_the_anchor_is_refused_because_it_needs_one_vocabulary():
    objective = read_settings({"teacher": {"path": "big"}, "anchor": {"weight": 0.1}}).objective
    student, teacher = model(make_tokenizer(), make_model().config), model(BYTES, make_foreign_teacher().config)
    with pytest.raises(OraRLError, match=r"anchor\.weight compares .* needs one vocabulary"):
        check_teacher(objective, student, teacher, {}, (8, 8))


@pytest.mark.parametrize(
    ("section", "distils_first"),
    [
        ({}, True),
        ({"opd": {"weight": 0.5}}, False),
        ({"anchor": {"weight": 1}}, False),
        ({"opd": {"first": False}}, False),
    ],
)
def test_auto_distils_first_only_from_a_teacher_without_another_job(section, distils_first):
    opd = read_settings({"imitation": {"enable": True}, "teacher": {"path": "big"}, **section}).objective.opd
    assert (bool(opd.first), opd.weight == 1) == (distils_first, distils_first)


def test_distillation_goes_on_while_the_kl_falls_and_ends_after_two_stalls():
    stage, steps = Distillation(), 0
    while not stage.is_over:
        steps += 1
        stage.observe(max(3 - steps / 8, 1), prompts=32, progress=steps / 1000)
    assert (steps, stage.plateau.is_reached) == (28, True)
