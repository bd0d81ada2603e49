import json
from pathlib import Path

from tests.annotated import write_records

MATH = "--task", "math"


def test_working_that_arrives_elsewhere_is_counted_and_not_written(prepare, check):
    rows = [{"question": f"{n} times 7?", "solution": "The answer is 13.", "answer": a} for n, a in enumerate((42, 13))]
    prepared = prepare(write_records(Path("a.jsonl"), rows), *MATH)
    assert prepared.truths == [r"\boxed{42}", "The answer is 13.\n\\boxed{13}"]
    assert "1 kept, wrong working" in prepared.printed
    assert check(prepared.path)["ok"]


def test_check_reports_a_score_above_the_full_one_and_one_that_is_text(check):
    sample = {
        "data_source": "mine",
        "prompt": [{"role": "user", "content": "?"}],
        "reward_model": {"ground_truth": "4"},
    }
    Path("a.jsonl").write_text(json.dumps(sample))
    for number, (score, fault) in enumerate({2: "oracle_above_full_score", "1.0": "reward_failed"}.items()):
        Path(f"reward{number}.py").write_text(f"def compute_score(**_): return {score!r}")
        assert list(check("a.jsonl", "--reward", f"reward{number}.py")["faults"]) == [fault]
