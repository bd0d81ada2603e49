"""A data source's writer is chosen by what the reward function does with the text, and not by what it imports."""

import itertools
import logging

import datasets
import pytest

from orarl import compute_score, register_task
from orarl.oracles.trials import Trials
from orarl.oracles.writers import Writers, first_of_each_source
from orarl.rewards.easyr1_reward import EasyR1RewardFunction
from orarl.rewards.reward_function import RewardFunction, load_module
from orarl.tasks.registry import TASKS
from tests.verl_data import row

OURS, PLAIN = "<answer>B</answer>", "B"
ARGUMENTS = "data_source, solution_str, ground_truth, extra_info"
DEFINE = f"def grade({ARGUMENTS}, strict=True):"
CALL = f"orarl.compute_score({ARGUMENTS})['score']"
EQUALS, CONTAINS = "solution_str == ground_truth", "ground_truth in solution_str"
HELPER = f"import orarl\n{DEFINE} return {CALL}"

# Each file with its oracle for the annotation B, and whether it scores with our task.
VERL_FILES = {
    "wraps ours": (HELPER, OURS, True),
    "wraps ours by its name": (
        f"from orarl import compute_score\n{DEFINE} return compute_score({ARGUMENTS})",
        OURS,
        True,
    ),
    "wraps ours asynchronously": (f"import orarl\nasync {DEFINE} return {CALL}", OURS, True),
    "wraps ours, or takes the annotation": (f"import orarl\n{DEFINE} return max({CALL}, {EQUALS})", OURS, True),
    "wraps ours through a helper": (f"import grading\n{DEFINE} return grading.grade({ARGUMENTS})", OURS, True),
    "imports ours inside the function": (f"{DEFINE}\n import orarl\n return {CALL}", OURS, True),
    "adds the tags before it calls ours": (
        f"{DEFINE}\n import orarl\n solution_str = f'<answer>{{solution_str}}</answer>' * ('<' not in solution_str)\n"
        f" return {CALL}",
        PLAIN,
        True,
    ),
    "has its own format": (f"{DEFINE} return {EQUALS}", PLAIN, False),
    "has its own format and an unused import": (f"import orarl\n{DEFINE} return {EQUALS}", PLAIN, False),
    "is lenient": (f"{DEFINE} return {CONTAINS}", PLAIN, False),
    "is lenient and has an unused import": (f"import orarl\n{DEFINE} return {CONTAINS}", PLAIN, False),
    "raises on tags": (f"{DEFINE} return ord(solution_str) == ord(ground_truth)", PLAIN, False),
    "raises without tags": (f"{DEFINE} return solution_str.split('>')[1][0] == ground_truth", OURS, False),
    "gives NaN without tags": (f"{DEFINE} return 1 if '<' in solution_str else float('nan')", OURS, False),
}

IMPORT = "from orarl.easyr1 import compute_score as ours\n"
COMPARES = "def grade(rows, task): return [{'overall': row['response'] == row['ground_truth']} for row in rows]"
EASYR1_FILES = {
    "is ours": (f"{IMPORT}grade = ours", OURS),
    "wraps ours": (f"{IMPORT}def grade(rows, task): return ours(rows, task)", OURS),
    "wraps ours through the module": (
        "import orarl.easyr1\ndef grade(rows, task): return orarl.easyr1.compute_score(rows, task)",
        OURS,
    ),
    "wraps ours row by row": (
        f"{IMPORT}REWARD_TYPE = 'sequential'\ndef grade(row, task): return ours([row], task)[0]",
        OURS,
    ),
    "wraps ours under an example's name": (
        f"{IMPORT}REWARD_NAME = 'math'\ndef grade(rows, task): return ours(rows, task)",
        OURS,
    ),
    "is an example": (f"REWARD_NAME = 'math'\n{COMPARES}", r"<think></think>\boxed{B}"),
    "has its own format": (COMPARES, PLAIN),
    "has its own format and an unused import": (IMPORT + COMPARES, PLAIN),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    (tmp_path / "grading.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)

    def save_file(code):
        (tmp_path / "reward.py").write_text(code)
        return str(tmp_path / "reward.py")

    return save_file


def writers_for(grade, **options):
    def function(data_source, solution_str, ground_truth, extra_info, **options):
        return grade(solution_str, ground_truth, **options)

    return Writers(Trials(RewardFunction(function, options)))


def write(writers, truth, source="video_qa", **extra_info):
    return writers.write(row(source, "?", truth, **extra_info)).text


@pytest.mark.parametrize(("code", "text", "scores_with_ours"), VERL_FILES.values(), ids=VERL_FILES)
def test_a_verl_function_gets_the_text_that_it_prefers(save, code, text, scores_with_ours):
    writers = Writers(Trials(RewardFunction(load_module(save(code)).grade)))
    assert write(writers, "B") == text
    assert (writers.find_scoring_task(row("video_qa", "?", "B")) == "video_qa") == scores_with_ours


@pytest.mark.parametrize(("code", "text"), EASYR1_FILES.values(), ids=EASYR1_FILES)
def test_an_easyr1_function_gets_the_text_that_it_prefers(save, code, text):
    function = EasyR1RewardFunction(save(code), "grade", {"task": "video_qa"})
    assert write(Writers(Trials(function)), "B", function.task) == text
    assert function.reads_prepared_annotations() == (text == OURS)


def test_the_function_is_tried_with_its_keyword_arguments():
    def grade(response, truth, layout):
        return response == layout.format(truth)

    assert write(writers_for(grade, layout="<answer>{}</answer>"), "B") == OURS
    assert write(writers_for(grade, layout="{}"), "B") == PLAIN


def test_a_choice_is_made_and_logged_once_for_each_data_source(caplog):
    caplog.set_level(logging.INFO, "orarl")
    responses = []
    writers = writers_for(lambda response, truth: responses.append(response) or response == truth)
    assert [write(writers, truth, source) for source in ("video_qa", "mc") for truth in "ABC"] == list("ABCABC")
    assert responses == ["<answer>A</answer>", "A"] * 2
    assert caplog.messages == [f"orarl: {sentence}" for sentence in writers.describe()]
    assert [message.split()[4] for message in caplog.messages] == ["video_qa", "mc"]


def test_samples_that_show_nothing_do_not_decide_for_the_rest():
    def grade(response, truth):
        return truth != "C" and response in ("<answer>A</answer>", "A", OURS)

    # Neither text of C is usable, both of A are, our task cannot read the third, and the fourth's texts are the same.
    for truths in itertools.permutations(["C", "A", "no option", OURS, "B"]):
        writers = writers_for(grade)
        assert {truth: write(writers, truth) for truth in truths}["B"] == OURS


def test_a_lenient_function_is_not_tried_for_ever_and_the_first_samples_suffice():
    responses = []
    writers = writers_for(lambda response, truth: responses.append(response) or 1)
    table = datasets.Dataset.from_dict({"data_source": ["video_qa"] * 20 + ["other"]})
    assert list(first_of_each_source(table, 21)) == [*range(8), 20]
    assert list(first_of_each_source(None, 21)) == [*range(8)]
    assert {write(writers, "B") for _ in range(20)} == {PLAIN}
    assert len(responses) == 2 * 8


def test_an_annotation_that_our_task_cannot_read_is_missing_only_for_a_function_that_calls_it():
    wrapper = writers_for(lambda response, truth: 0.1 + compute_score("video_qa", response, truth)["score"])
    with pytest.warns(UserWarning, match="unusable"):
        assert write(wrapper, "no option") == ""
    assert write(wrapper, "B") == OURS
    assert write(writers_for(str.__eq__), "no option") == "no option"


def test_some_data_needs_no_trial(monkeypatch):
    monkeypatch.setitem(TASKS, "shout", None)  # removes the name again afterwards
    register_task("shout", score=str.__eq__, oracle=str.upper)
    writers = writers_for(lambda response, truth: pytest.fail("The reward function was called."))
    assert write(writers, "B", orarl_format=1) == OURS
    assert write(writers, "hi", "shout") == "HI"
    assert write(writers, "4", "math") == "Answer: 4"
    assert write(writers, "B", "mine") == PLAIN


def test_temporal_grounding_means_our_task_unless_the_function_prefers_the_annotation():
    assert write(writers_for(lambda response, truth: 1), "[3, 7]", "temporal_grounding") == "<answer>3 to 7</answer>"
    assert write(writers_for(str.__eq__), "[3, 7]", "temporal_grounding") == "[3, 7]"
