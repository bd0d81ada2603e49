"""The oracles that we write for verl's data sets, against verl's own reward functions."""

import json
from types import SimpleNamespace

import pandas
import pytest
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.reward_score import default_compute_score

from orarl import OraRLError, compute_score
from orarl.config import read_settings
from orarl.integrations.verl_plugin.startup.dataset_check import VerlPrompts
from orarl.integrations.verl_plugin.startup.preflight import fit_reward_to_template
from orarl.integrations.verl_plugin.startup.reward_manager import ManagedRewardFunction, max_length_penalty
from tests.tiny_model import make_tokenizer
from tests.verl_config import verl_config
from tests.verl_data import STOCK_ROWS, gsm8k_row, row

WORKED = [
    (row("lighteval/MATH", "?", "4", solution=r"So \boxed{4}."), r"So \boxed{4}."),
    (row("HuggingFaceH4/MATH-500", "?", "4") | {"solution": "2+2"}, "2+2\n\\boxed{4}"),
    (row("math_dapo", "?", "-4", solution=r"So \boxed{-4}."), "So \\boxed{-4}.\nAnswer: -4"),
    (row("aime2024", "?", "204"), "Answer: 204"),
    (row("hiyouga/geometry3k", "?", "4", solution="2+2"), r"<think>2+2</think>\boxed{4}"),
    (row("hiyouga/geometry3k", "?", "4", solution=r"<think>2+2</think> \boxed{4}"), r"<think>2+2</think> \boxed{4}"),
    (row("openai/gsm8k", "?", "4"), "#### 4"),
    (row("openai/gsm8k", "?", "4", solution="#### 1. Add\nIt is 4."), "#### 1. Add\nIt is 4.\n#### 4"),
    (row("math_dapo", "?", "4", solution="Final Answer: It is $4$."), "Final Answer: It is $4$.\nAnswer: 4"),
    (row("math_dapo", "?", "4", solution="2+2\nAnswer: 4\n"), "2+2\nAnswer: 4\n"),
]

SELECTED = "algorithm.adv_estimator=orarl"


def student(tokenizer):
    return SimpleNamespace(tokenizer=tokenizer, generation_config=None)


def builder(*overrides, after_prompt="", section=None):
    tokenizer = make_tokenizer()
    tokenizer.chat_template += after_prompt
    prompts = VerlPrompts(verl_config(SELECTED, *overrides), read_settings(section), student(tokenizer))
    return lambda sample: prompts.build(sample | {"raw_prompt": sample["prompt"]})


def score(sample, response):
    result = default_compute_score(sample["data_source"], response, sample["reward_model"]["ground_truth"])
    return result["score"] if isinstance(result, dict) else result


@pytest.fixture(scope="module")
def build():
    return builder()


@pytest.mark.parametrize(("sample", "expected"), STOCK_ROWS + WORKED)
def test_an_oracle_gets_the_top_of_its_reward_function_s_range_and_nonsense_the_bottom(build, sample, expected):
    prompt = build(sample)
    assert prompt.oracle.source.text == expected
    assert (score(sample, "no idea"), score(sample, expected)) == prompt.reward_range


@pytest.mark.parametrize("after_prompt", ["", "<think>"])
@pytest.mark.parametrize("source", ["openai/gsm8k", "lighteval/MATH", "math_dapo", "hiyouga/geometry3k"])
def test_a_solution_from_the_oracle_s_key_is_finished_as_one_from_the_usual_column(source, after_prompt):
    usual = builder(after_prompt=after_prompt)(row(source, "?", "4", solution="Add two and two."))
    build = builder(after_prompt=after_prompt, section={"oracle": {"key": "extra_info.worked"}})
    sample = row(source, "?", "4", worked="Add two and two.")
    assert build(sample).oracle.token_ids == usual.oracle.token_ids != []
    assert score(sample, after_prompt + usual.oracle.source.text) == 1
    assert build(row(source, "?", "4", worked=None)).is_withheld


def test_every_real_gsm8k_solution_is_an_accepted_oracle(build, shared_file):
    records = [json.loads(line) for line in shared_file("data/gsm8k-train.jsonl").read_text().splitlines()]
    assert records
    for index, record in enumerate(records):
        sample = gsm8k_row(record["question"], record["answer"], index)
        assert build(sample).oracle.source.text == record["answer"]
        assert score(sample, record["answer"]) == 1


@pytest.mark.parametrize(("data_source", "solution"), [("openai/gsm8k", "2+2\n#### 5"), ("math_dapo", "Answer: 5")])
def test_a_wrong_solution_is_not_patched_with_the_right_answer(build, data_source, solution):
    assert build(row(data_source, "?", "4", solution=solution)).oracle.source.text == solution


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (row("lighteval/MATH", "?", "4", solution="2+2"), "2+2\n</think>\n\n\\boxed{4}"),
        (row("math_dapo", "?", "4"), "</think>\n\nAnswer: 4"),
        (row("hiyouga/geometry3k", "?", "4", solution=r"<think>2+2</think>\boxed{4}"), "2+2\n</think>\n\n\\boxed{4}"),
    ],
)
def test_an_oracle_closes_the_think_block_that_the_chat_template_opens(sample, expected):
    assert builder(after_prompt="<think>\n")(sample).oracle.source.text == expected
    assert score(sample, expected) >= 0.9  # Geometry3K's format reward needs an opening tag in the response


def test_a_user_s_oracle_is_fitted_under_the_run_s_own_template_options():
    template = "{% if thinking %}<think>{% endif %}"
    sample = row("mine", "?", "4", oracle="Two and two.\n\nIt is 4.")
    assert builder(after_prompt=template)(sample).oracle.source.text == "Two and two.\n\nIt is 4."
    build = builder("+data.apply_chat_template_kwargs.thinking=true", after_prompt=template)
    assert build(sample).oracle.source.text == "Two and two.\n</think>\n\nIt is 4."


def test_the_range_of_a_user_s_reward_function_is_not_guessed_from_the_data_source():
    build = builder("reward.custom_reward_function.path=pkg://orarl")
    assert build(row("math_dapo", "?", "4")).reward_range == (0, 1)


def test_a_row_for_another_agent_loop_never_gets_a_written_answer(build):
    prompt = build(STOCK_ROWS[0][0] | {"agent_name": "tool_agent"})
    assert (prompt.loop, prompt.oracle.turns, prompt.is_withheld) == ("tool_agent", [], True)


def test_the_oracle_s_column_may_be_missing_from_one_of_the_files(tmp_path):
    bare = {name: value for name, value in row("mine", "?", "4").items() if name != "extra_info"}
    files = [str(tmp_path / f"{name}.parquet") for name in ("bare", "worked")]
    for file, sample in zip(files, [bare, row("mine", "?", "5", worked="2+3=5")], strict=True):
        pandas.DataFrame([sample]).to_parquet(file)
    config = verl_config(SELECTED, "data.filter_overlong_prompts=false", "data.train_batch_size=2")
    dataset = RLHFDataset(files, make_tokenizer(), config.data)

    prompts = VerlPrompts(config, read_settings({"oracle": {"key": "extra_info.worked"}}), student(make_tokenizer()))
    prompts.check(dataset)
    assert [prompts.build(dataset[number]).oracle.source.text for number in (0, 1)] == ["4", "2+3=5"]
    with pytest.raises(OraRLError, match=r"Did you mean extra_info\.worked"):
        VerlPrompts(config, read_settings({"oracle": {"key": "worked"}}), student(make_tokenizer())).check(dataset)


@pytest.mark.parametrize(
    ("manager", "enable", "penalty"), [("dapo", True, 0.5), ("dapo", False, 0), ("naive", True, 0)]
)
def test_only_the_dapo_manager_s_overlong_buffer_widens_the_range(manager, enable, penalty):
    buffer = f"+reward.reward_kwargs.overlong_buffer_cfg={{enable:{enable},len:8,penalty_factor:0.5}}"
    assert max_length_penalty(verl_config(f"reward.reward_manager.name={manager}", buffer)) == penalty


@pytest.mark.parametrize(
    ("task", "truth", "expected"),
    [
        ("math", r"8 + 9 makes \boxed{17}", "8 + 9 makes \\boxed{17}\n</think>\n\n\\boxed{17}"),
        ("math", "<think>\nThree fives.\n</think>\n\n\\boxed{15}", "Three fives.\n</think>\n\n\\boxed{15}"),
        ("video_qa", "B", "</think>\n\n<answer>B</answer>"),
    ],
)
def test_a_task_s_oracle_closes_the_template_s_think_block_once(task, truth, expected):
    oracle = builder("+orarl=tasks", after_prompt="<think>\n")(row(task, "?", truth)).oracle
    assert oracle.source.text == expected
    assert compute_score(task, expected, truth, starts_in_think_block=True)["score"] == 1


@pytest.mark.parametrize("estimator", ["grpo", "orarl"])
@pytest.mark.parametrize(("after_prompt", "unfinished"), [("<think>\n", 0), ("", 1)])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_under_a_template_that_thinks_unfinished_reasoning_earns_nothing(
    tmp_path, estimator, after_prompt, unfinished, is_wrapped
):
    (wrapper := tmp_path / "mine.py").write_text(
        "import orarl\ndef compute_score(**row):\n    return orarl.compute_score(**row)['score']"
    )
    tokenizer = make_tokenizer()
    tokenizer.chat_template += after_prompt
    tokenizer.save_pretrained(tmp_path)
    config = verl_config(
        f"algorithm.adv_estimator={estimator}", "+orarl=tasks", f"actor_rollout_ref.model.path={tmp_path}"
    )
    if is_wrapped:
        config.reward.custom_reward_function.path = str(wrapper)
    fit_reward_to_template(config)
    assert ("ORARL_STARTS_IN_THINK_BLOCK" in str(config.ray_kwargs)) == (not unfinished)
    reward, sample = ManagedRewardFunction(config, tokenizer), row("math", "?", "4")
    responses = r"Perhaps \boxed{4}, but", r"Yes.</think>\boxed{4}"
    assert [reward.score(sample | {"raw_prompt": sample["prompt"]}, text) for text in responses] == [unfinished, 1]
