import numpy as np
import pytest

from orarl import OraRLError, compute_score
from orarl.config import OracleSettings
from orarl.oracles.finding import OracleText, check_oracle_key, find_oracle_text
from orarl.oracles.trials import Trials
from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import describe
from tests.verl_data import row

WRITE = Writers(Trials(RewardFunction(compute_score))).write


def text(sample, writer=WRITE, **settings):
    return find_oracle_text(sample, OracleSettings(**settings), writer).text


def test_the_first_source_that_applies_wins():
    def writer(sample):
        return OracleText("written", "a test")

    full = row("mine", "?", "7", oracle="own", solution="worked")
    assert text(full, writer, key="extra_info.solution", template="={answer}") == "worked"
    assert text(full, writer, template="={answer}") == "own"
    bare = row("mine", "?", "7")
    assert text(bare, writer, template="={answer}") == "=7"
    assert text(bare, writer) == "written"
    assert text(bare) == "7"


@pytest.mark.parametrize("empty", [None, "", " \n", float("nan"), [], np.array([])])
def test_an_empty_cell_passes_on_to_the_next_source(empty):
    assert text(row("mine", "?", "7", oracle=empty)) == "7"
    missing = find_oracle_text(row("mine", "?", empty), OracleSettings(template="={answer}"), WRITE)
    assert (missing.text, missing.origin) == ("", "reward_model.ground_truth is empty")


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        (0, "0"),
        (np.int64(3), "3"),
        (np.array([1.5, 4.0]), "[1.5, 4.0]"),
        ({"名": "é"}, '{"名": "é"}'),
        (" 7\n", " 7\n"),
    ],
)
def test_a_ground_truth_of_any_type_becomes_text(truth, expected):
    assert text(row("mine", "?", truth)) == expected


def test_a_template_and_its_answer_stay_plain_text():
    sample = row("mine", "?", r"\frac{1}{answer} {0} ${oc.env:HOME}")
    assert text(sample, template=r"{x} \boxed{{answer}}") == r"{x} \boxed{\frac{1}{answer} {0} ${oc.env:HOME}}"


def test_a_task_writes_its_oracle_or_says_why_not():
    assert text(row("temporal_grounding", "?", "[3, 7]")) == "<answer>3 to 7</answer>"
    unusable = find_oracle_text(row("temporal_grounding", "?", "soon"), OracleSettings(), WRITE)
    assert unusable.text == ""
    assert "soon" in unusable.origin


@pytest.mark.parametrize("key", ["solution", "extra_info.soluton"])
def test_a_key_that_names_no_column_suggests_one(key):
    sample = row("mine", "?", "7", solution=None)
    check_oracle_key([sample], OracleSettings(key="extra_info.solution"))
    with pytest.raises(OraRLError, match=rf"oracle\.key={key} is not a column.*extra_info\.solution"):
        check_oracle_key([sample], OracleSettings(key=key))


def test_a_sample_is_named_by_source_index_and_question():
    content = [{"type": "image", "image": object()}, {"type": "text", "text": "Find x."}]
    sample = row("geometry", "", "7", index=12) | {"raw_prompt": [{"role": "user", "content": content}]}
    assert describe(sample) == "geometry, index 12, prompt 'Find x.'"
