"""What `orarl compare` runs and keeps. A stand-in takes the place of each process; tests/e2e has the real ones."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from orarl.cli.main import main
from orarl.config import read_settings
from orarl.config.run_checks import check_estimator
from orarl.integrations.launch.local_run import parse_overrides
from orarl.integrations.launch.presets import read_preset
from orarl.integrations.verl_plugin.startup.preflight import check_config
from orarl.toolkit.compare.methods import METHODS
from orarl.toolkit.compare.schedule import Schedule
from orarl.toolkit.compare.trials import Trial
from orarl.toolkit.report.logs import find_runs
from orarl.training.run_record import name_method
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

STAGED = ["--methods", "sft_grpo", "trainer.total_training_steps=4"]
RATE = "actor_rollout_ref.actor.optim.lr"


@pytest.fixture
def launches(monkeypatch):
    """The overrides of each. GRPO does best at a rate of 0.1, and the others at the highest."""

    class Launch:
        job, outcomes, seen = "", {}, []

        def __init__(self, arguments, log, environment):
            self.values, self.log = parse_overrides([word for word in arguments if "=" in word]), log
            self.seen.append(self.values)

        def poll(self):
            if isinstance(outcome := self.outcomes.pop(self.values["trainer.experiment_name"], ""), BaseException):
                raise outcome
            rate = self.values.get("actor_rollout_ref.actor.optim.lr", 0.5)
            score = 0.3 - abs(rate - 0.1) if self.values["algorithm.adv_estimator"] == "grpo" else rate
            last = min(self.values.get("trainer.total_training_steps", 1), 4)
            lines = [{"step": step, "data": {"val-core/a/reward/mean@1": score * step}} for step in (0, last)]
            tokens = {"perf/total_num_tokens": 30, "prompt_length/mean": 5, "response_length/mean": 10}
            lines += [{"step": step + 1, "data": tokens} for step in range(last)]
            self.log.with_name("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
            return outcome

        def stop(self):
            self.log.write_text("stopped")

    monkeypatch.setattr("orarl.cli.compare.Launch", Launch)
    monkeypatch.setattr("orarl.toolkit.compare.running._POLL_SECONDS", 0)
    monkeypatch.setattr("orarl.toolkit.report.page._draw", lambda series: {})
    return Launch


def names(launches):
    return [values["trainer.experiment_name"] for values in launches.seen]


@pytest.mark.parametrize(
    "name", sorted(METHODS.keys() - {"grpo", "orarl", "sft_grpo", "boosted", "opd", "grpo+opd", "opd_grpo"})
)
def test_a_method_is_its_preset(name):
    preset = {"unpruned": "no_pruning"}.get(name, name)
    method = METHODS[name]
    overrides = read_preset(method.preset) if method.preset else method.overrides
    configs = verl_config("algorithm.adv_estimator=rloo", *overrides), verl_config(f"+orarl={preset}")
    ours, theirs = map(OmegaConf.to_container, configs)
    ours["algorithm"]["orarl"]["console"] = {"brief": True}  # That is no part of a method.
    assert ours == theirs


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


def test_a_method_s_own_rates_replace_the_shared_ones_and_only_results_see_the_test_data(launches):
    Path("my test.parquet").touch()
    rates = ["--lrs", "0.3,grpo=0.1,grpo=0.2,sft=0.4", "--test", "my test.parquet"]
    assert main([*COMMAND, "--seeds", "0", "--methods", "grpo,sft,auto", *rates]) == 0
    sweep = ["grpo_lr-0.1_sweep-seed-1", "grpo_lr-0.2_sweep-seed-1"]
    assert names(launches) == [*sweep, "grpo_lr-0.1_seed-0", "sft_lr-0.4_seed-0", "auto_lr-0.3_seed-0"]
    assert [values.get("data.val_files") for values in launches.seen] == [None] * 2 + [["my test.parquet"]] * 3


def test_sft_then_grpo_is_one_launch_whose_first_stage_has_the_best_rate_of_sft(launches, capsys):
    assert main([*COMMAND, *STAGED, "--seeds", "0", "--lrs", "0.1,0.2", "--sft-share", "0.75"]) == 0
    assert names(launches)[:2] == ["sft_lr-0.1_sweep-seed-1", "sft_lr-0.2_sweep-seed-1"]
    rates = [(values["algorithm.orarl.imitation.lr"], values[RATE]) for values in launches.seen]
    assert rates == [(0.1, 0.1), (0.2, 0.2), (0.2, 0.1), (0.2, 0.2), (0.2, 0.1)]
    last = launches.seen[-1]
    assert (last["algorithm.adv_estimator"], last["algorithm.orarl.imitation.share"]) == ("grpo", 0.75)
    assert Trial.load(Path("out/sft_grpo/sft-lr-0.2/lr-0.1/seed-0")).sft_rate == 0.2
    assert "SFT then GRPO, rate 0.2 then 0.1" in capsys.readouterr().out


def test_the_two_launches_that_format_1_had_for_sft_then_grpo_open_as_one_run():
    folder, tokens = Path("out/sft_grpo/sft-lr-0.2/lr-0.1/seed-0"), {"perf/total_num_tokens": 30}
    tokens |= {"prompt_length/mean": 5, "response_length/mean": 10, "val-core/a/reward/mean@1": 0.5}
    for step, (place, method, rate) in enumerate([(folder / "first-stage", "sft", 0.2), (folder, "sft_grpo", 0.1)], 1):
        place.mkdir(parents=True, exist_ok=True)
        record = {"orarl_format": 1, "method": method, "seed": 0, "rate": rate, "is_sweep": False, "arguments": []}
        (place / "run.json").write_text(json.dumps(record | {"status": "finished", "error": "", "job": ""}))
        (place / "metrics.jsonl").write_text(json.dumps({"step": step, "data": tokens}) + "\n")
    [run] = find_runs([Path("out")])
    assert (run.trial.name, run.sampled_tokens) == ("sft_grpo/sft-lr-0.2/lr-0.1/seed-0", {1: 0, 2: 20})


def test_with_seconds_every_method_gets_that_time_and_no_limit_on_its_steps(launches):
    assert main([*COMMAND, "--methods", "grpo,sft_grpo,auto", "--seeds", "0", "--seconds", "90"]) == 0
    limits = {
        (values["algorithm.orarl.time.limit"], values["trainer.total_training_steps"]) for values in launches.seen
    }
    assert (len(launches.seen), limits) == (3, {(90, 1_000_000)})


def test_without_a_rate_for_sft_the_second_stage_is_left_out(launches, capsys):
    launches.outcomes.update({f"sft_lr-{rate}_sweep-seed-2": "It diverged." for rate in (0.1, 0.2)})
    assert main([*COMMAND, *STAGED, "--lrs", "sft=0.1,sft=0.2,sft_grpo=0.1"]) == 1
    assert len(launches.seen) == 2
    assert "sft is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "grpo,boost"], "Did you mean boosted?"),
        (["critic.enable=true"], "With the method grpo, this run cannot start"),
        (["trainer.steps=2"], "verl cannot read the overrides"),
        (["--lrs", "gpro=1e-4"], "Did you mean grpo?"),
        (["--lrs", "grpo=0"], "must be numbers above 0"),
        (["--test", "absent.parquet"], "absent.parquet, which is not a file"),
        (["--test", "data.seed=1"], "Put it before --test"),
        ([*STAGED, "--sft-share", "0.1"], "gives SFT 0 of 4"),
        (["--seconds", "0"], "--seconds must be a number above 0"),
        (["--seconds", "9", "actor_rollout_ref.actor.optim.lr_scheduler_type=cosine"], "no schedule can depend on it"),
        (["steps"], "not an override"),
        (["--address", "ray://head:10001"], "must be the dashboard's"),
    ],
)
def test_a_wrong_command_starts_nothing(launches, refused, arguments, message):
    assert message in refused(*COMMAND, *arguments)
    assert (launches.seen, Path("out").exists()) == ([], False)


@pytest.mark.parametrize("name", [name for name in METHODS if "opd" not in name])
def test_a_method_is_the_same_with_the_preset_auto_among_the_overrides(name):
    def settings(preset):
        [trial] = Schedule(None, None, [preset], [name], [0], [0.1]).results({name: 0.1, "sft": 0.1})
        algorithm = verl_config(*trial.arguments).algorithm
        check_estimator(algorithm.adv_estimator, algorithm.get("orarl"))
        return algorithm.adv_estimator, replace(read_settings(algorithm.get("orarl")), console=None)

    assert settings("+orarl=[cpu,auto]") == settings("+orarl=cpu")


def test_with_a_teacher_each_method_is_what_its_name_says():
    command = ["+orarl=[cpu,opd]", "algorithm.orarl.teacher.path=big"]
    command.append("actor_rollout_ref.rollout.tensor_model_parallel_size=1")
    assert Schedule(None, None, command, [], [0], []).methods == ["grpo", "opd"]
    methods = ["grpo", "opd", "grpo+opd", "opd_grpo"]
    for trial in Schedule(None, None, command, methods, [0], []).results(dict.fromkeys(methods)):
        assert name_method(check_config(verl_config(*trial.arguments)), "grpo") == trial.method


def test_without_methods_grpo_is_compared_with_the_command_s_own(launches):
    assert main(["compare", "+orarl=[cpu,auto]", "actor_rollout_ref.rollout.n=4", "--seeds", "0"]) == 0
    assert names(launches) == ["grpo_seed-0", "auto_seed-0"]


@pytest.mark.parametrize("changed", ["train.parquet", "reward.py", "test.parquet", "model/weights", "mine.yaml"])
def test_no_run_is_kept_once_what_it_read_has_changed(launches, refused, changed):
    Path("model").mkdir()
    for name in ("train.parquet", "reward.py", "test.parquet", "model/weights", "model/config.json"):
        Path(name).write_text("")
    Path("mine.yaml").write_text("defaults: [ppo_trainer, _self_]\n")
    keys = "data.train_files=[train.parquet]", "reward.custom_reward_function.path=reward.py"
    command = [
        *COMMAND,
        *keys,
        "actor_rollout_ref.model.path=model",
        "-cd",
        ".",
        "-cn",
        "mine",
        "--test",
        "test.parquet",
    ]
    assert main(command) == main(command) == 0
    assert len(launches.seen) == 4
    Path(changed).write_text(Path(changed).read_text() + "data: {shuffle: false}")
    named = {"mine.yaml": "the recipe", "model/weights": "model"}.get(changed, changed)
    assert f"holds a run from before {named} changed" in refused(*command)
