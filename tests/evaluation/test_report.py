"""`orarl report`, on logs in verl's format, and in a real browser where there is one."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from orarl import OraRLConfig, plan_step
from orarl.algorithm.groups import Groups
from orarl.algorithm.plan import describe_groups
from orarl.cli.main import main
from orarl.integrations.launch.local_run import read_json_lines
from orarl.toolkit.compare.trials import FINISHED, Trial
from orarl.toolkit.report.logs import find_runs
from orarl.toolkit.report.series import describe_estimate, find_baseline, group_runs, tabulate_results
from orarl.training.group_log import GroupLog
from orarl.training.rows import Prompt
from orarl.training.run_record import SUFFIX, RunRecord, identify_experiment

MARKUP = (
    "</pre></td><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"> {{ 7*7 }} $x^$ \ud83d"
)
SCORES, IS_ORACLE = np.array([0, 0, 0, 0.1, 1, 0, 0, 0.15, 0.3, 1]), np.arange(10) % 5 == 4
GROUPS = Groups.from_rows(np.arange(10) // 5, IS_ORACLE)
PLAN = plan_step(SCORES, GROUPS.of_row, IS_ORACLE, OraRLConfig())


def write_log(name, final, steps=3, **metrics):
    """With the groups of `PLAN`, if it has any `metrics`."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    own = {"critic/score/mean": 0.2, "timing_s/step": 2.0, "timing_s/gen": 1.0, "actor/entropy": None}
    own |= (PLAN.metrics | describe_groups(GROUPS, SCORES, PLAN) | metrics) if metrics else {}
    lines = [{"step": step, "data": own} for step in range(1, steps + 1)]
    for place, score in ((0, 0.1), (steps, final)):
        data = {
            "val-core/a/reward/mean@2": score - 0.1,
            "val-core/é/acc/mean@2": score + 0.1,
            "val-core/a/acc/best@2/mean": 1,
        }
        lines.insert(place, {"step": place, "data": data})
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")
    log, prompts = GroupLog(path), [Prompt(None, task=MARKUP, text=MARKUP)] * 2
    for step in range(1, steps + 1) if metrics else ():
        log.add(step, prompts, GROUPS, SCORES, PLAN, lambda rows: [f"{row} {MARKUP}" for row in rows])
    return path


def report(*runs):
    """The page's text, with | after each cell."""
    assert main(["report", *map(str, runs)]) == 0
    page = Path("report.html").read_text(encoding="utf-8").partition("<body>")[2]
    return html.unescape(re.sub(r"<[^>]*>", "", page.replace("</td>", "|")))


@pytest.fixture
def runs():
    for seed in range(3):
        write_log(f"runs/grpo_seed{seed}.jsonl", 0.2 + seed / 100)
        write_log(f"runs/<b>$ours^$/seed-{seed}/metrics.jsonl", 0.5 + seed / 10, **{"orarl/oracles_too_long": 1})
    Path("runs/train.jsonl").write_text('{"prompt": "no log"}\n')
    return "runs"


def test_the_diagnostics_of_a_step():
    """The oracle lifts the groups' means to 0.22 and 0.29, past two of the three better rollouts."""
    assert describe_groups(GROUPS, SCORES, PLAN) == pytest.approx(
        {
            f"groups/{name}": value
            for name, value in {
                "all_failed_fraction": 0.5,
                "better_rollouts": 3,
                "better_punished_by_plain_row": 2,
                "better_punished_by_plain_row_fraction": 2 / 3,
                "better_kept": 2,
                "better_punished": 0,
                "better_punished_fraction": 0,
            }.items()
        }
    )


def test_groups_are_logged_ever_more_seldom():
    write_log("a.jsonl", 0.5, steps=130, any=1)
    assert [line["step"] for line in read_json_lines(Path("a.groups.jsonl"))] == [1, 2, 4, 8, 16, 32, 50, 100]


def test_seeds_are_pooled_and_what_is_seen_becomes_advice(runs):
    text = report(runs)
    assert "grpo|3|0.100|0.210 \u00b1 0.025|0.200 to 0.220|\u2013|2.00|" in text
    assert "<b>$ours^$|3|0.100|0.600 \u00b1 0.248|0.500 to 0.700|+0.390 \u00b1 0.245|2.00|" in text
    assert "<b>$ours^$|50.0%|66.7%|0.0%|" in text
    assert "<b>$ours^$|18|0|9|0|0|" in text
    assert "Ahead of GRPO in every seed: <b>$ours^$." in text
    assert "Raise data.max_response_length" in text
    assert "+orarl=auto" not in text
    assert re.search(r"rollout\|\s0.000\|\s-0.0\d\d\|\sdropped\|", text)

    failing = {"groups/all_failed_fraction": 0.8}
    assert "Try +orarl=auto" in report(write_log("a.jsonl", 0.1, **failing))
    assert "+orarl=auto" not in report(write_log("a.jsonl", 0.1, **failing, **{"groups/oracle_boost": 1}))
    assert "withheld (orarl/oracles_bare)" in report(write_log("a.jsonl", 0.1, **{"orarl/oracles_bare": 1}))
    assert "fewer than three seeds" in report("a.jsonl", "runs/grpo_seed0.jsonl")


def test_the_intervals_are_student_s_and_welch_s():
    assert describe_estimate([0.5, 0.6, 0.7]) == "0.600 \u00b1 0.248"  # 4.303 * 0.1 / sqrt(3)
    assert describe_estimate([0.5, 0.6, 0.7], [0.2, 0.3, 0.4]) == "+0.300 \u00b1 0.227"  # 2.776 * sqrt(0.02 / 3)
    assert (describe_estimate([1, 1], [0, 0]), describe_estimate([1], [0, 0.5])) == ("+1.000 \u00b1 0.000", "+0.750")


def write_trial(method, seed, scores, metrics):
    """Write a comparison's run that validates at every step, with prompts of 5 tokens and responses of 10."""
    trial = Trial(method, seed, None, False, [], FINISHED)
    trial.save(Path("out", trial.name))
    lines = [{"step": step, "data": {"val-core/a/reward/mean@1": score}} for step, score in enumerate(scores)]
    for line in lines[1:]:
        line["data"] |= {"prompt_length/mean": 5, "response_length/mean": 10, **metrics}
    Path("out", trial.name, "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))


def test_methods_are_compared_with_each_other_and_by_their_sampled_tokens():
    varying = {"orarl/rollouts_per_prompt": 4.5, "orarl/groups": 3, "orarl/groups_left_out": 1}
    for seed, noise in enumerate((-0.01, 0.01)):
        write_trial("grpo", seed, [0.1, 0.2, 0.3, 0.5 + noise, 0.5 + noise], {"perf/total_num_tokens": 32 * 15})
        write_trial("sft", seed, [0.1, 0.2, 0.3, 0.4, 0.4 + noise], {"perf/total_num_tokens": 4 * 15})
        write_trial("orarl", seed, [0.1, 0.495 + noise, 0.6, 0.7, 0.8 + noise], varying)
    text = report("out")
    assert "OraRL|+0.300 \u00b1 0.061|+0.400 \u00b1 0.061|\u2013|" in text
    assert "GRPO|1,280|3|960|100%|" in text
    assert "SFT|0|not reached|" in text
    assert "OraRL|720|2|360|38%|" in text
    assert 'alt="Validation score against sampled tokens"' in Path("report.html").read_text()


def test_the_tokens_of_a_real_log_are_those_of_its_rollouts():
    """Its steps had oracles and padding rows beside their 12 rollouts, whose mean lengths were 34.67 and 40."""
    [run] = find_runs([Path(__file__).parents[1] / "release/stored/comparison"])
    assert run.sampled_tokens == pytest.approx({1: 416, 2: 416 + 480})


def test_logs_that_are_cut_off_or_saved_otherwise_open(refused):
    log = write_log("a.jsonl", 0.5, any=1)
    whole, expected = log.read_bytes(), report(log)
    for encoding in ("utf-8-sig", "utf-16"):
        log.write_bytes(whole.decode().replace("\n", "\r\n\r\n").encode(encoding))
        assert report(log) == expected
    log.write_bytes(whole[: whole.rindex("é".encode()) + 1])
    Path("a.groups.jsonl").write_bytes(Path("a.groups.jsonl").read_bytes()[:-99])
    assert "a.jsonl is cut off in line 4" in (text := report(log))
    assert "a.groups.jsonl is cut off in line 2" in text
    log.write_bytes(b"torn\n" + whole)
    assert "a.jsonl, line 1 is not valid JSON" in refused("report", log)


def test_it_names_what_is_no_run_and_replaces_only_a_report(refused, runs):
    Path("empty").mkdir()
    assert "Train with trainer.logger=[console,file]" in refused("report", "empty")
    assert "Cannot read absent" in refused("report", "absent")
    assert "line 1 is not a line of verl's file log" in refused("report", "runs/train.jsonl")
    assert "is no report of orarl" in refused("report", runs, "--out", "runs/grpo_seed0.jsonl")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_the_charts_are_drawn_and_a_model_s_output_stays_text(runs, tmp_path):
    def browse(page, *options):
        quiet = [
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-sync",
        ]
        quiet += ["--disable-component-update", f"--user-data-dir={tmp_path}/profile"]
        command = ["chromium", "--headless", *quiet, *["--no-sandbox"] * (os.geteuid() == 0), *options, page.as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    report(runs)
    browse(page := tmp_path / "report.html", "--screenshot=page.png", "--window-size=1200,2400")
    pixels = np.array(Image.open("page.png").convert("RGB"))
    assert (pixels == (0x00, 0x9E, 0x73)).all(-1).sum() > 200  # the second method's curves

    # Without the page's policy, so that the escaping alone must hold, and with a script that looks at the result.
    probe = (
        "<script>onload = () => document.body.dataset.seen = JSON.stringify([document.title, document.scripts.length,"
    )
    probe += (
        "[...document.images].map(i => i.naturalWidth > 0), document.querySelector('td pre').textContent])</script>"
    )
    page.write_text(re.sub("<meta http-equiv[^>]*>", "", page.read_text(encoding="utf-8")) + probe, encoding="utf-8")
    seen = json.loads(html.unescape(re.search(r'data-seen="(.*?)"', browse(page, "--dump-dom"))[1]))
    assert seen == ["Training report", 1, [True] * 6, f"0 {MARKUP[:-1]}\\ud83d"]


@pytest.mark.parametrize(
    ("last", "after", "advice"),
    [
        ({"val-core/a/reward/mean@1": float("nan")}, "not finite", "at step 2, `val-core/a/reward/mean@1` became NaN"),
        ({"val-core/a/reward/mean@1": None}, "not finite", "became NaN or infinite"),  # as verl writes NaN
        ({"actor/grad_norm": float("inf")}, "0.900 at step 1", "training went on after the last validation"),
    ],
)
def test_an_earlier_score_never_passes_for_the_last(tmp_path, last, after, advice):
    first = {"timing_s/step": 1, "val-core/a/reward/mean@1": 0.9, "val-core/b/reward/mean@1": 0.9}
    lines = [{"step": 1, "data": first}, {"step": 2, "data": {"timing_s/step": 1} | last}]
    if "actor/grad_norm" not in last:
        lines[1]["data"]["val-core/b/reward/mean@1"] = 0.9
    (log := tmp_path / "run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert main(["report", str(log), "--out", str(tmp_path / "report.html")]) == 0
    text = html.unescape(re.sub("</?code>", "`", (tmp_path / "report.html").read_text()))
    assert f">{after}<" in text
    assert advice in text


@pytest.mark.parametrize(("step", "value"), [(1, 10**400), (1, 1e308), (1, -1e308), (10**400, 1)], ids=range(4))
def test_a_number_that_no_trainer_logs_is_refused(tmp_path, capsys, step, value):
    (log := tmp_path / "run.jsonl").write_text(json.dumps({"step": step, "data": {"critic/score/mean": value}}))
    assert main(["report", str(log), "--out", str(tmp_path / "report.html")]) == 1
    assert "run.jsonl, line 1: its" in capsys.readouterr().err


def test_the_gap_to_a_teacher_is_shown():
    log = write_log("opd.jsonl", 0.5, **{"opd/advantage_mean": -2.0, "opd/judged_fraction": 0.9})
    log.write_text(log.read_text() + json.dumps({"step": 4, "data": {"opd/advantage_mean": -0.5}}) + "\n")
    assert "opd|4|2.000|0.500|75%|90%|" in report(log)


def test_a_run_is_known_by_its_settings_and_not_by_its_name():
    def write(name, method, **config):
        facts = {"log": None, "model": "", "adapter": None, "precision": "", "max_tokens": 1, "template_options": {}}
        record = RunRecord(method=method, experiment=identify_experiment(config), **facts)
        record.save(write_log(f"runs/{name}.jsonl", 0.2 if method == "grpo" else 0.5).with_suffix(SUFFIX))

    write("qwen_s100", "auto", trainer={"total_training_steps": 100})
    write("qwen_s2000", "auto", trainer={"total_training_steps": 2000})
    write("grpo_orarl", "orarl", rate=1)
    for name in ("first", "second"):
        write(f"plain_{name}", "grpo", data={"seed": len(name)}, trainer={"experiment_name": name})
    rows = {row[0]: (row[1], row[5]) for row in tabulate_results(group_runs(find_runs([Path("runs")]))).rows}
    assert rows == {
        "plain": ("2", "\u2013"),
        **dict.fromkeys(["grpo_orarl", "qwen_s100", "qwen_s2000"], ("1", "+0.300")),
    }


def test_logs_without_settings_are_no_seeds_by_a_number_and_no_baseline_with_oracles():
    logs = [
        write_log("qwen_s100.jsonl", 0.1),
        write_log("qwen_s2000.jsonl", 0.2),
        write_log("grpo_orarl.jsonl", 1, a=1),
    ]
    all_series = group_runs(find_runs(logs))
    assert (len(all_series), find_baseline(all_series)) == (3, None)
