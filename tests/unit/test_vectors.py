"""Values of the published implementation."""

import json

import pytest
import torch

from orarl import OraRLConfig, plan_step, sampled_token_opd_loss


@pytest.fixture(scope="module")
def vectors(shared_file):
    return json.loads(shared_file("vectors.json").read_text())


def close(expected):
    return pytest.approx(expected, abs=1e-5)


def test_plan(vectors):
    assert vectors["orarl"]
    for case in vectors["orarl"]:
        plan = plan_step(case["rewards"], case["group_ids"], case["is_oracle"], OraRLConfig(**case["config"]))
        name, expected = case["name"], case["expected"]
        assert plan.keep.tolist() == expected["kept_rows"], name
        assert plan.advantages_before_selection == close(expected["advantages_before_selection"]), name
        assert plan.advantages == close(expected["advantages_after_correction"]), name
        assert {key: plan.metrics[key] for key in expected["metrics"]} == close(expected["metrics"]), name


def test_opd(vectors):
    assert vectors["opd"]
    for case in vectors["opd"]:
        student = torch.tensor(case["student_logp"], requires_grad=True)
        mask = None if case["mask"] is None else torch.tensor(case["mask"])
        loss, stats = sampled_token_opd_loss(student, torch.tensor(case["teacher_logp"]), mask, case["advantage_clip"])
        loss.backward()
        name, expected = case["name"], case["expected"]
        assert loss.item() == close(expected["loss"]), name
        assert student.grad.numpy() == close(torch.tensor(expected["grad_student"]).numpy()), name
        assert stats == close(expected["stats"]), name
