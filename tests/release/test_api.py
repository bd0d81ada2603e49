"""Python programs that were written against the release keep working."""

import dataclasses

import numpy as np
import pytest

import orarl
from tests.release.surface import describe_arguments, released, verl_registries

ARGUMENTS = released("arguments")
RECORDS = {
    "CorrectionConfig": {"rms_match": False, "rms_min_scale": 0.5, "sigma_policy_floor": 0.01, "eps": 1e-5},
    "PostSelectionReference": {"policy_rms": 0.5, "sigma_policy": 0.25, "policy_rows": 8},
    "OraRLConfig": {
        "gain_gamma": 0.5,
        "oracle_scale": 3.0,
        "oracle_gap_beta": 1.0,
        "oracle_cap_ratio": None,
        "oracle_cap_min": 0.1,
        "oracle_cap_max": 0.9,
        "keep_positive": 2,
        "keep_negative": 3,
        "rms_match": False,
        "rms_min_scale": 0.4,
        "sigma_floor": 0.01,
        "reward_range": (-1, 2),
        "oracle_boost": 0.0,
        "prune": False,
        "correct": True,
        "advantages": "grpo",
    },
}


def assert_accepts_released_calls(function, before):
    now = describe_arguments(function)
    for name, argument in before.items():  # A default that is a record of settings may gain fields.
        if isinstance(argument.get("default"), dict):
            now[name]["default"] = {key: now[name]["default"].get(key) for key in argument["default"]}
    assert {name: now.get(name) for name in before} == before
    added = {name: argument for name, argument in now.items() if name not in before}
    required = [name for name, argument in added.items() if "default" not in argument and "VAR" not in argument["kind"]]
    assert required == []


def test_all_sixteen_names_are_exported():
    assert len({*ARGUMENTS, "OraRLError"} & set(orarl.__all__)) == 16
    assert issubclass(orarl.OraRLError, ValueError)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_public_name_keeps_its_arguments(name):
    assert_accepts_released_calls(getattr(orarl, name), ARGUMENTS[name])


@pytest.mark.parametrize(("name", "arguments"), released("registries").items(), ids=list(released("registries")))
def test_a_function_in_verl_s_registries_keeps_its_arguments(name, arguments):
    assert_accepts_released_calls(verl_registries()[name], arguments)


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_is_a_frozen_dataclass(name):
    values = RECORDS[name]
    record = getattr(orarl, name)(*values.values())
    assert [field.name for field in dataclasses.fields(record)][: len(values)] == list(values)
    assert dataclasses.asdict(record).items() >= values.items()
    assert {record} == {getattr(orarl, name)(**values)}

    first = next(iter(values))
    other = True if first == "rms_match" else 0.75
    assert (
        dataclasses.asdict(dataclasses.replace(record, **{first: other})).items() >= (values | {first: other}).items()
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(record, first, other)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("OraRLConfig", "gain_gamma", -1),
        ("OraRLConfig", "oracle_scale", float("nan")),
        ("OraRLConfig", "oracle_cap_min", 2),
        ("OraRLConfig", "keep_positive", 1.5),
        ("OraRLConfig", "keep_negative", True),
        ("OraRLConfig", "prune", "no"),
        ("OraRLConfig", "reward_range", (1, 0)),
        ("OraRLConfig", "advantages", "ppo"),
        ("CorrectionConfig", "rms_min_scale", 2),
        ("CorrectionConfig", "eps", 0),
        ("PostSelectionReference", "policy_rms", float("inf")),
        ("PostSelectionReference", "policy_rows", 0),
    ],
)
def test_a_bad_value_raises_our_error_and_names_the_field(name, field, value):
    with pytest.raises(orarl.OraRLError, match=field):
        getattr(orarl, name)(**RECORDS[name] | {field: value})
    with pytest.raises(orarl.OraRLError, match=field):
        dataclasses.replace(getattr(orarl, name)(**RECORDS[name]), **{field: value})


def test_a_reward_range_may_be_a_list():
    assert orarl.OraRLConfig(reward_range=[-1, 1]).reward_range == (-1, 1)


def test_a_plan_keeps_its_fields_and_its_numbers():
    plan = orarl.plan_step([0.1, 0.9, 0.4, 0.2, 0.3, 1.0], ["a"] * 6, [False] * 5 + [True], orarl.OraRLConfig())
    assert plan.keep.tolist() == [0, 1, 3, 5]
    np.testing.assert_allclose(plan.advantages, [-0.32023354, 0.24855215, -0.25130749, 0.32298888], atol=1e-8)
    before = [-0.28523623, 0.53997525, 0.01573344, -0.18523623, -0.08523623, 0.64797029]
    np.testing.assert_allclose(plan.advantages_before_selection, before, atol=1e-8)
    assert plan.metrics["orarl/kept_rows"] == 4
