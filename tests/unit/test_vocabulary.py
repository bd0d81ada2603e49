import string
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig

from orarl import OraRLError
from orarl.models.passes.packing import TokenRow
from orarl.oracles.finding import OracleText
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.teachers.vocabulary import compare_vocabularies
from tests.tiny_model import END, SPECIAL, TEMPLATE, make_tokenizer
from tests.tiny_vision import TEMPLATE as WITH_PARTS

SIZE = len(make_tokenizer())


def model(added=(), padding=0, template=TEMPLATE, **options):
    tokenizer = make_tokenizer(**options)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.chat_template = template
    config = LlamaConfig(vocab_size=len(tokenizer) + padding)
    return SimpleNamespace(tokenizer=tokenizer, generation_config=None, hf_config=config)


def test_the_same_tokenizer_maps_each_id_to_itself():
    tokens = compare_vocabularies(model(), model())
    assert (tokens.columns(), tokens.notes) == (list(range(SIZE)), ())


@pytest.mark.parametrize(
    ("student", "teacher", "message"),
    [
        (
            {},
            {"characters": string.printable[:-3].replace("ab", "ba")},
            "id 14 is 'a' to the student and 'b' to the teacher; id 15 is 'b' to the student and 'a' to the teacher",
        ),
        ({}, {"characters": string.printable[:-3][::-1]}, "; and 91 more"),
        ({"added": ["<think>"]}, {"padding": 9}, f"id {SIZE} is '<think>' to the student and unknown to the teacher"),
        ({"added": ["<|image_pad|>"]}, {}, "image_pad"),
        ({"end": "<stop>"}, {}, "'<stop>' to the student and unknown"),
        ({}, {"padding": -1}, f"id {SIZE - 1}, .* is beyond the models' shared {SIZE - 1} logits"),
    ],
)
def test_a_difference_is_refused_by_name(student, teacher, message):
    with pytest.raises(OraRLError, match=message):
        compare_vocabularies(model(**student), model(**teacher))


@pytest.mark.parametrize(
    ("student", "teacher", "width"),
    [
        ({"padding": 3}, {"padding": 27}, SIZE + 3),
        ({"padding": 27}, {}, SIZE),
        ({"added": ["[PAD]"]}, {"padding": 5}, SIZE),
        ({"added": ["<|extra_0|>"]}, {"added": ["<unused0>", "<unused1>"]}, SIZE + 1),
    ],
)
def test_other_padding_works(student, teacher, width):
    assert compare_vocabularies(model(**student), model(**teacher)).columns() == list(range(width))


def test_tokens_that_only_the_teacher_has_are_left_out_and_named():
    tokens = compare_vocabularies(model(padding=9), model(added=["<think>"], padding=8))
    assert (tokens.width, "'<think>'" in tokens.notes[0]) == (SIZE, True)


def test_another_end_of_turn_is_swapped_in():
    turn = SPECIAL.index("<turn>")
    tokens = compare_vocabularies(model(), model(end="<turn>"))
    assert (tokens.columns()[END], tokens.columns()[turn], tokens.maps_prompts) == (turn, END, False)
    assert "ends its turn with '<end>' and the teacher with '<turn>'" in tokens.notes[0]


def test_so_is_one_that_the_student_lacks_and_the_teacher_s_prompts_use():
    tokens = compare_vocabularies(model(), model(end="<stop>", template=TEMPLATE.replace("<end>", "<stop>")))
    assert (len(tokens.columns()), tokens.columns()[END], tokens.maps_prompts) == (SIZE, SIZE, True)
    assert not any("templates differ" in note for note in tokens.notes)


def test_another_chat_template_is_pointed_out():
    assert "templates differ" in compare_vocabularies(model(), model(template=f"Hi.{TEMPLATE}")).notes[0]


def ask(content, annotation="42", template="{prompt} {not a slot} {annotation}", max_tokens=99, reads_media=True):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    prompts = TeacherPrompts(template, make_tokenizer(), {"chat_template": WITH_PARTS}, max_tokens, reads_media)
    return prompts.build({"data_source": "mine", "raw_prompt": messages}, OracleText(annotation, "it is empty"))


def test_the_annotation_joins_the_user_s_turn_and_all_text_stays_text():
    text = make_tokenizer().decode(ask("Say {annotation}.", r"\1 {prompt}").token_ids)
    assert text == r"<turn>Be brief.<end><turn>Say {annotation}. {not a slot} \1 {prompt}<end><turn>"


def test_with_media_the_student_s_row_keeps_its_pixels_and_their_positions_and_gets_a_new_ending():
    tokenizer = make_tokenizer()
    parts = [{"type": "text", "text": "See "}, {"type": "video"}, {"type": "text", "text": "When?"}]
    prompt = ask(parts, template="Hint: {annotation}. {prompt}")
    start, ending = tokenizer.encode("<turn>See <unk><unk><unk><unk>"), tokenizer.encode("When?<end><turn>")
    positions = torch.arange(len(start + ending) + 2).repeat(4, 1)
    positions[1:, 5:9], positions[1:, 9:] = torch.tensor([5, 5, 6, 6]), positions[1:, 9:] - 2
    row = TokenRow(torch.tensor(start + ending), torch.tensor([7, 8]), positions, {"pixels": 1})

    read = prompt.rewrite(row, "a row")
    assert tokenizer.decode(read.prompt) == "<turn>See <unk><unk><unk><unk>Hint: 42. When?<end><turn>"
    assert read.positions[0].tolist() == list(range(len(read.tokens)))
    assert read.positions[2].tolist() == [0, 1, 2, 3, 4, 5, 5, 6, 6, *range(7, len(read.tokens) - 2)]
    assert (read.media, read.response.tolist()) == (row.media, [7, 8])
    with pytest.raises(OraRLError, match="a row: its prompt does not end as the chat template writes it"):
        prompt.rewrite(TokenRow(row.prompt[:-1], row.response), "a row")


def test_a_sample_without_an_annotation_is_named(caplog):
    assert ask("Why?", annotation="") is None
    assert "prompt 'Why?'] has no annotation to show the teacher: it is empty" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Why?", {"max_tokens": 20}, "takes 34 tokens for the teacher"),
        ([{"type": "video"}], {"template": None, "reads_media": False}, "the teacher reads only text"),
    ],
)
def test_a_prompt_that_the_teacher_cannot_read_is_refused(content, options, message):
    with pytest.raises(OraRLError, match=message):
        ask(content, **options)
