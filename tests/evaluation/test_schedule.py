"""What `orarl compare` runs and keeps. A stand-in takes the place of each process; tests/e2e has the real ones."""

import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from orarl.cli.main import main
from orarl.evaluation.comparison.compared_methods import METHODS
from orarl.evaluation.comparison.trials import Trial
from orarl.integrations.launch.local_run import parse_overrides
from tests.verl_config import verl_config

COMMAND = [
    "compare",
    "+orarl=cpu",
    "actor_rollout_ref.rollout.n=8",
    "algorithm.adv_estimator=grpo",
    "--out",
    "out",
    "--seeds",
    "0,1",
]


@pytest.fixture
def launches(monkeypatch):
    """The overrides of each. GRPO does best at a rate of 0.1, and the others at the highest."""

    class Launch:
        job, outcomes, seen = "", {}, []

        def __init__(self, arguments, log, environment):
            self.values, self.log = parse_overrides(arguments), log
            self.seen.append(self.values)

        def poll(self):
            if isinstance(outcome := self.outcomes.pop(self.values["trainer.experiment_name"], ""), BaseException):
                raise outcome
            rate = self.values.get("actor_rollout_ref.actor.optim.lr", 0.5)
            score = 0.3 - abs(rate - 0.1) if self.values["algorithm.adv_estimator"] == "grpo" else rate
            lines = [{"step": step, "data": {"val-core/a/reward/mean@1": score * step}} for step in (0, 1)]
            self.log.with_name("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
            return outcome

        def stop(self):
            self.log.write_text("stopped")

    monkeypatch.setattr("orarl.cli.compare.Launch", Launch)
    monkeypatch.setattr("orarl.evaluation.comparison.running._POLL_SECONDS", 0)
    monkeypatch.setattr("orarl.evaluation.report.page._draw", lambda series: {})
    return Launch


def names(launches):
    return [values["trainer.experiment_name"] for values in launches.seen]


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"grpo", "orarl"}))
def test_a_method_is_its_preset(name):
    preset = {"unpruned": "no_pruning", "boosted": "sparse"}.get(name, name)
    configs = verl_config(*METHODS[name].overrides), verl_config(f"+orarl={preset}")
    assert OmegaConf.to_container(configs[0]) == OmegaConf.to_container(configs[1])


def test_grpo_keeps_the_user_s_switches():
    config = verl_config("++algorithm.orarl.speed.shared_prompt=false", *METHODS["grpo"].overrides)
    assert config.algorithm.orarl.speed == {"shared_prompt": False}


def test_finished_runs_outlive_an_interruption_and_a_failed_one_is_shown_and_tried_again(launches, capsys, refused):
    launches.outcomes["grpo_seed-1"] = KeyboardInterrupt()
    assert main(COMMAND) == 130
    assert Path("out/grpo/seed-1/verl.log").read_text() == "stopped"
    launches.outcomes["orarl_seed-1"] = "<It> ran out of memory."
    assert main(COMMAND) == 1
    printed = capsys.readouterr().out
    assert "orarl/seed-1 failed. <It> ran out of memory." in printed
    assert ["OraRL", "1,", "1", "failed", "0.000", "0.500"] in [line.split()[:6] for line in printed.splitlines()]
    assert "&lt;It&gt; ran out of memory." in Path("out/report.html").read_text()
    assert main(COMMAND) == 0
    assert names(launches) == ["grpo_seed-0", "orarl_seed-0", *["grpo_seed-1"] * 2, *["orarl_seed-1"] * 2]
    assert [(v["data.seed"], v["actor_rollout_ref.rollout.seed"]) for v in launches.seen[1:3]] == [(0, 0), (1, 1)]
    assert Trial.load(Path("out/orarl/seed-1/previous-1")).error == "<It> ran out of memory."
    assert "holds a run with algorithm.adv_estimator=grpo where this has data.shuffle=false" in refused(
        *COMMAND, "data.shuffle=false"
    )


def test_each_method_gets_its_best_rate_from_a_seed_of_its_own(launches, capsys):
    launches.outcomes["orarl_lr-0.4_sweep-seed-2"] = "It diverged."
    assert main([*COMMAND, "--lrs", "0.05,0.1,0.2,0.4", "--jobs", "3"]) == 1
    assert names(launches)[8:] == [f"{method}_seed-{n}" for n in (0, 1) for method in ("grpo_lr-0.1", "orarl_lr-0.2")]
    rows = [line.split()[:6] for line in capsys.readouterr().out.splitlines()[1:3]]
    assert rows == [["GRPO,", "rate", "0.1", "2", "0.000", "0.300"], ["OraRL,", "rate", "0.2", "2", "0.000", "0.200"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "grpo,boost"], "Did you mean boosted?"),
        (["actor_rollout_ref.rollout.n=2"], "With the method orarl, this run cannot start"),
        (["trainer.steps=2"], "verl cannot read the overrides"),
        (["steps"], "not an override"),
        (["--address", "ray://head:10001"], "must be the dashboard's"),
    ],
)
def test_a_wrong_command_starts_nothing(launches, refused, arguments, message):
    assert message in refused(*COMMAND, *arguments)
    assert (launches.seen, Path("out").exists()) == ([], False)
