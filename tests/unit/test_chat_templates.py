"""Oracles from every source, under the chat templates of real models."""

import json
from types import SimpleNamespace

import pytest

from orarl import compute_score
from orarl.config import read_settings
from orarl.models.response_form import ResponseForm
from orarl.oracles.oracle import Fault
from orarl.rewards.reward_function import RewardFunction
from orarl.toolkit.check.judge import ResponseLimit
from orarl.toolkit.generate.chat_server import fit_reasoning
from orarl.training.prompt_builder import PromptBuilder
from tests.chat_templates import END_OF_SENTENCE, FAMILIES, make_family
from tests.tiny_model import make_tokenizer
from tests.verl_data import row

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
# The oracles of a bare answer A, and of the working R with that answer.
RESPONSES = [
    ("Qwen2.5", {}, "A<|im_end|>", "R\nA<|im_end|>"),
    ("Qwen3", {}, "<think>\n\n</think>\n\nA<|im_end|>", "<think>\nR\n</think>\n\nA<|im_end|>"),
    ("Qwen3", OFF, "A<|im_end|>", "R\nA<|im_end|>"),
    ("Qwen3-Base", {}, "A<|endoftext|>", "R\nA<|endoftext|>"),
    ("Qwen3-Instruct-2507", {}, "A<|im_end|>", "R\nA<|im_end|>"),
    ("Qwen3-Thinking-2507", OFF, "</think>\n\nA<|im_end|>", "R\n</think>\n\nA<|im_end|>"),
    ("Qwen3.5", {}, "</think>\n\nA<|im_end|>", "R\n</think>\n\nA<|im_end|>"),
    ("Qwen3.5", OFF, "A<|im_end|>", "R\nA<|im_end|>"),
    ("Qwen3.5-2B", {}, "A<|im_end|>", "R\nA<|im_end|>"),
    ("Qwen3.5-2B", ON, "</think>\n\nA<|im_end|>", "R\n</think>\n\nA<|im_end|>"),
    ("R1-Distill", {}, f"</think>\n\nA{END_OF_SENTENCE}", f"R\n</think>\n\nA{END_OF_SENTENCE}"),
    ("GLM-4.5", {}, "\n<think></think>\nA<|user|>", "\n<think>R</think>\nA<|user|>"),
    ("GLM-4.5", OFF, "\nA<|user|>", "\nR\nA<|user|>"),
    ("GLM-4.7", {}, "</think>A<|user|>", "R</think>A<|user|>"),
    ("GLM-4.7", OFF, "A<|user|>", "R\nA<|user|>"),
    ("Gemma 3", {}, "A<end_of_turn>", "R\nA<end_of_turn>"),
    ("Llama 3.1", {}, "A<|eot_id|>", "R\nA<|eot_id|>"),
    ("gpt-oss", {}, f"{FINAL}A<|return|>", f"{ANALYSIS}R<|end|><|start|>assistant{FINAL}A<|return|>"),
]
ANSWER = "<answer>B</answer>"
SOURCES = {
    "a task": ({}, {}),
    "a template": ({"template": "<answer>{answer}</answer>"}, {}),
    "a solution": ({"key": "extra_info.worked"}, {"worked": "It has legs."}),
    "an open solution": ({"key": "extra_info.worked"}, {"worked": "<think>It has legs."}),
    "a whole response": ({}, {"oracle": f"<think>\nIt has legs.\n</think>\n\n{ANSWER}"}),
    "a response without the opening tag": ({}, {"oracle": f"It has legs.</think>{ANSWER}"}),
    "an empty block": ({}, {"oracle": f"<think></think>{ANSWER}"}),
}


def build(family, options, sample, reward=compute_score, **oracle):
    tokenizer, generation = make_family(family)
    builder = PromptBuilder(
        read_settings({"oracle": {"bare": "always", **oracle}}),
        SimpleNamespace(tokenizer=tokenizer, generation_config=generation),
        RewardFunction(reward),
        max_tokens=999,
        template_options=options,
        uses_oracles=True,
        teacher=None,
    )
    return tokenizer, builder.build(sample | {"raw_prompt": sample["prompt"]}).oracle


@pytest.mark.parametrize(("family", "options", "bare", "worked"), RESPONSES)
def test_an_oracle_has_the_model_s_own_form_and_ends_its_turn(family, options, bare, worked):
    for expected, solution in ((bare, ""), (worked, "2+2")):
        tokenizer, oracle = build(family, options, row("lighteval/MATH", "?", "4", solution=solution), lambda **_: 1)
        assert tokenizer.decode(oracle.token_ids) == expected.replace("A", r"\boxed{4}").replace("R", "2+2")


@pytest.mark.parametrize("options", [ON, OFF], ids=["thinking on", "thinking off"])
@pytest.mark.parametrize("family", FAMILIES)
def test_from_every_source_it_scores_in_full_and_no_block_opens_or_closes_twice(family, options):
    for source, (settings, columns) in SOURCES.items():
        sample = row("video_qa", "?", "B", **columns)
        tokenizer, oracle = build(family, options, sample, **settings)
        prompt = tokenizer.apply_chat_template(sample["prompt"], add_generation_prompt=True, tokenize=False, **options)
        text = prompt + tokenizer.decode(oracle.token_ids)
        assert text.count("<think>") <= text.count("</think>") <= 1, (source, text)
        is_open, shown = (
            prompt.rstrip().endswith("<think>"),
            tokenizer.decode(oracle.token_ids, skip_special_tokens=True),
        )
        assert compute_score("video_qa", shown, "B", starts_in_think_block=is_open)["score"] == 1, (source, text)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("<think><think>a</think>b</think>4", "a\nb\n</think>\n\n4"),
        ("2+2 is \\boxed{4}.\n\nAnswer: 4", "2+2 is \\boxed{4}.\n</think>\n\nAnswer: 4"),
        ("2+2 is \\boxed{4}.\n\n[asy] draw(a); [/asy]", "{}\n</think>\n\n\\boxed{4}"),
        ("Add them. That makes 4.", "{}\n</think>\n\nThat makes 4."),
        ("<answer>\nx = 5\n\nprint(x)\n</answer>", "</think>\n\n{}"),
        ("    import os\n\n    return os.sep", "</think>\n\n{}"),
        ("```\nprint(5)\n```\n\nThis prints it.", "</think>\n\n{}"),
    ],
)
def test_an_open_block_closes_once_before_the_whole_final_answer(given, expected):
    source = build("Qwen3.5", {}, row("mine", "?", "4", oracle=given))[1].source
    assert source.text == expected.replace("{}", given)
    assert source.is_bare == expected.startswith("</think>")  # It would teach the model to skip its reasoning.


def test_a_remark_after_a_solution_s_box_does_not_become_its_answer():
    solution = "2+2 is $\\boxed{4}$.\n\nNote the symmetry."
    oracle = build("Qwen3.5", {}, row("lighteval/MATH", "?", "4", solution=solution), lambda **_: 1)[1]
    assert oracle.source.text == f"{solution}\n</think>\n\n\\boxed{{4}}"


def test_the_channels_of_gpt_oss_are_read_as_a_think_block():
    responses = "analysisPerhaps \\boxed{4}. But", "analysisYes.assistantfinal\\boxed{4}", "analysis gives \\boxed{4}"
    assert [compute_score("math", text, "4")["score"] for text in responses] == [0, 1, 1]
    assert fit_reasoning(responses[1], True, ResponseForm()) == "<think>Yes.</think>\\boxed{4}"


def test_a_reward_function_decides_only_where_the_model_could_sample_both_texts(caplog):
    def exact(solution_str, ground_truth, **_):
        return float(solution_str == ground_truth)

    def wants_tags(solution_str, **_):
        return float(solution_str.startswith("<think>"))

    assert build("Qwen3", {}, row("mine", "?", "B"), exact)[1].source.text == "B"
    assert "get no <think> block from the chat template" in caplog.text
    assert build("Qwen3.5", {}, row("mine", "?", "B"), exact)[1].source.text == "</think>\n\nB"

    sample = row("mine", "?", "B", oracle="<think>Legs.</think>B")
    assert build("Qwen3.5", OFF, sample, lambda **_: 1)[1].source.text == "Legs.\n\nB"
    assert build("Qwen3.5", OFF, sample, wants_tags)[1].source.text == "<think>Legs.</think>B"
    assert build("Qwen3.5", OFF, sample, lambda **rest: 0.9 + 0.1 * wants_tags(**rest))[1].source.text == "Legs.\n\nB"
    alone = build("Qwen3.5", OFF, sample, exact)[1].source
    assert (alone.text, alone.is_bare) == ("B", True)
    assert "lose their reasoning: thinking is off" in caplog.text


@pytest.mark.parametrize(("family", "options"), [("Qwen3.5", {}), ("gpt-oss", {}), ("R1-Distill", OFF)])
def test_a_model_that_must_reason_gets_no_bare_answer(family, options):
    assert build(family, options, row("video_qa", "?", "B"), bare="auto")[1].fault is Fault.BARE


def test_the_template_of_a_processor_counts_as_it_does_for_the_hosts(tmp_path):
    tokenizer = make_tokenizer()
    processor = SimpleNamespace(chat_template=tokenizer.chat_template + "<think>")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": processor.chat_template}))
    assert ResponseLimit(str(tmp_path), 9, {}, False).form.thinks
    model = SimpleNamespace(tokenizer=tokenizer, generation_config=None, processor=processor)
    options = {"max_tokens": 99, "template_options": {}, "uses_oracles": True, "teacher": None}
    builder = PromptBuilder(read_settings(None), model, RewardFunction(compute_score), **options)
    assert builder.texts.find(row("video_qa", "?", "B")).text == f"</think>\n\n{ANSWER}"
