"""Oracles that are lists of messages: how they are read, and the turns that they become under real chat templates."""

import asyncio
import json
from types import SimpleNamespace

import pandas
import pytest
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.tools.schemas import OpenAIFunctionToolSchema

from orarl import OraRLError
from orarl.config import read_settings
from orarl.integrations.verl_plugin.rollout.loops import Replay, _require_whole
from orarl.oracles.oracle import Fault
from orarl.rewards.reward_function import RewardFunction
from orarl.training.prompt_builder import PromptBuilder
from tests.chat_templates import make_family
from tests.stepping import Driver, ends_in_the_answer
from tests.tiny_model import make_tokenizer
from tests.verl_data import row

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 4, "b": 5}}}
DIALOGUE = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "9"},
    {"role": "assistant", "content": "The sum of those is 9"},
]
NUMBERS = {"type": "object", "properties": {name: {"type": "integer"} for name in "ab"}, "required": ["a", "b"]}
SCHEMA = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}


class InALoop(PromptBuilder):
    def find_loop(self, sample):
        return "tool_agent"


def build(oracle, family="Qwen2.5", section=None, max_tokens=500, **options):
    tokenizer, generation = make_family(family) if family else (make_tokenizer(), None)
    model = SimpleNamespace(tokenizer=tokenizer, generation_config=generation)
    arguments = {"max_tokens": max_tokens, "template_options": options, "uses_oracles": True, "teacher": None}
    builder = InALoop(read_settings(section), model, RewardFunction(ends_in_the_answer), **arguments)
    sample = row("mine", "4 + 5?", "9", oracle=oracle)
    return tokenizer, builder.build(sample | {"raw_prompt": sample["prompt"]}).oracle


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize(
    ("family", "parser", "stop"),
    [
        ("Qwen2.5", "hermes", "<|im_end|>"),
        ("Qwen3", "hermes", "<|im_end|>"),
        ("Qwen3.5", "qwen3_coder", "<|im_end|>"),
        ("GLM-4.5", "glm", "<|observation|>"),
        ("GLM-4.7", "glm", "<|observation|>"),
    ],
)
def test_verl_s_parser_finds_the_call_in_the_first_turn_and_none_in_the_last(family, parser, stop, thinks):
    reasoned = [DIALOGUE[0] | {"reasoning_content": "I will add."}, *DIALOGUE[1:]]
    tokenizer, oracle = build(reasoned, family, enable_thinking=thinks)

    async def calls_in(turn):
        schemas = [OpenAIFunctionToolSchema.model_validate(SCHEMA)]
        _, calls = await ToolParser.get_tool_parser(parser, tokenizer).extract_tool_calls(turn, schemas)
        return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]

    assert [asyncio.run(calls_in(turn)) for turn in oracle.turns] == [[CALL["function"]], []]
    first, last = map(tokenizer.decode, oracle.turns)
    assert first.endswith(stop)
    assert ("I will add." in first) == (thinks and family != "Qwen2.5")
    assert [text.count("</think>") for text in (first, last)] == [int(thinks and family != "Qwen2.5")] * 2


def through_parquet(messages, folder):
    pandas.DataFrame([{"oracle": messages}]).to_parquet(folder / "one.parquet")
    return pandas.read_parquet(folder / "one.parquet")["oracle"][0]


def test_every_usual_spelling_gives_the_same_turns(tmp_path):
    as_text = {"id": "1", "function": {"name": "add", "arguments": json.dumps(CALL["function"]["arguments"])}}
    spellings = [
        json.dumps(DIALOGUE),
        through_parquet(DIALOGUE, tmp_path),
        [{"role": "user", "content": "4 + 5?"}, *DIALOGUE],
        [{"role": "system", "content": "Add."}, {"role": "user", "content": "4 + 5?"}, *DIALOGUE],
        [message | {"role": message["role"].title()} for message in DIALOGUE],
        [{"role": "assistant", "content": None, "tool_calls": [as_text]}, *DIALOGUE[1:]],
        [{"role": "assistant", "tool_calls": [CALL["function"]]}, DIALOGUE[2]],
        [*DIALOGUE[:2], {"role": "assistant", "content": [{"type": "text", "text": DIALOGUE[2]["content"]}]}],
    ]
    expected = build(DIALOGUE)[1].turns
    assert len(expected) == 2
    assert [build(spelling)[1].turns for spelling in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize("oracle", [None, "9", "4 and 5 make 9", [{"role": "assistant", "content": "9"}], "[4, 5]"])
def test_nothing_but_a_dialogue_is_replayed_even_where_bare_answers_may_train(oracle):
    found = build(oracle, section={"oracle": {"bare": "always", "template": "It is {answer}"}})[1]
    assert (found.fault, found.turns) == (Fault.BARE, [])


@pytest.mark.parametrize(
    ("first", "options", "reason"),
    [
        (DIALOGUE[0], {"family": None}, "tool_calls that the chat template does not write"),
        (DIALOGUE[0], {"max_tokens": 30}, "over the response limit of 30"),
        ({"role": "assistant", "tool_calls": [{"name": "add", "arguments": "{a"}]}, {}, "a JSON object of arguments"),
        ({"role": "assistant", "tool_calls": ["add"]}, {}, "needs a name"),
        ({"role": "assistant", "content": " "}, {}, "message that is empty"),
        ({"role": "assistant", "content": "a<|im_end|>b"}, {}, "ends the turn before its own end"),
    ],
)
def test_a_dialogue_that_the_model_could_not_sample_is_left_out_with_the_reason(first, options, reason):
    oracle = build([first, *DIALOGUE[1:]], **options)[1]
    assert (oracle.turns, reason in str(oracle)) == ([], True)


def test_in_a_single_turn_one_message_is_its_text_and_a_dialogue_names_the_setting():
    def oracle_of(messages):
        return Driver().build(row("mine", "4 + 5?", "9", oracle=messages)).oracle

    assert oracle_of(DIALOGUE[2:]).token_ids == oracle_of(DIALOGUE[2]["content"]).token_ids != []
    assert "default_agent_loop=tool_agent" in str(oracle_of(DIALOGUE))
    assert oracle_of('[{"role": "cook"}]').source.text == '[{"role": "cook"}]'


def test_a_replay_that_the_loop_cuts_or_outlasts_is_an_error():
    replay = Replay([[5, 6, 7], [8, 9]], 0)

    def ask(**sampling):
        return asyncio.run(replay.generate(sampling_params=sampling)).token_ids

    assert ask(stop_token_ids=[6]) == [5, 6]
    with pytest.raises(OraRLError, match="ended after 1 of the oracle's 2 turns"):
        _require_whole(replay, [5, 6])
    assert ask() == [8, 9]
    _require_whole(replay, [5, 6, 0, 8, 9])
    with pytest.raises(OraRLError, match="never cut"):
        _require_whole(replay, [5, 6, 0, 8])
    with pytest.raises(OraRLError, match="asks for another turn"):
        ask()
