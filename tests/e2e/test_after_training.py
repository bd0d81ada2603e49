"""From a launch with a preset to what its user reads, exports, evaluates and reports on."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from orarl.cli.main import main
from orarl.integrations.launch.local_run import local_ray_environment, read_json_lines
from orarl.toolkit.report.logs import find_runs
from tests.annotated import RECORDS, write_media, write_records
from tests.e2e.launching import (
    CUSTOM_REWARD,
    KEEP_BARE,
    LEGACY,
    PROBES,
    TINY_RUN,
    V1,
    Run,
    probe_variables,
    run_verl,
    write_inputs,
)
from tests.e2e.reference import TEMPERATURE
from tests.tiny_model import make_model, response_log_probs
from tests.tiny_vision import save_model
from tests.verl_data import row

ROWS = [row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=f"={truth}") for truth in "abcd"]
ROWS += [row("math_dapo", f"{n} + 1?", str(n + 1), index=0, split="train", oracle="") for n in range(2)]
LORA = "actor_rollout_ref.model.lora_rank=4", "actor_rollout_ref.model.lora_alpha=16"
TWO_RANKS = "trainer.n_gpus_per_node=2"
WITH_HF_MODEL = "actor_rollout_ref.actor.checkpoint.save_contents=[model,hf_model]"
CASES = {
    "lora-two-ranks": (V1, *LORA, TWO_RANKS, WITH_HF_MODEL),
    "lora": (LEGACY, *LORA),
    "full": (V1,),
    "full-two-ranks": (LEGACY, TWO_RANKS),
}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name != "lora-two-ranks")) for name in CASES]
)
def run(request, tmp_path_factory):
    """No variable names the log's place, and the command asks for the console alone."""
    write_inputs(folder := tmp_path_factory.mktemp(request.param), ROWS)
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "+orarl=[cpu,auto]", *TINY_RUN, *CASES[request.param]]
    command += [CUSTOM_REWARD, f"data.train_batch_size={len(ROWS)}", "actor_rollout_ref.rollout.n=4"]
    command += ["trainer.logger=[console]", "trainer.default_local_dir='my run'", "trainer.save_freq=1"]
    command += ["trainer.val_before_train=true", "trainer.test_freq=2", "trainer.validation_data_dir=validation"]
    command += ["++algorithm.orarl.speed.skip_old_pass=false"]  # That pass gives the checkpoint's own log-probs.
    with local_ray_environment() as environment:
        environment |= probe_variables(folder)
        del environment["VERL_FILE_LOGGER_PATH"]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-8000:]
    (folder / "verl.log").write_text(result.stdout + result.stderr)
    return Run(folder, 0, re.sub(r"(?m)^\S*\(\w+ pid=\d+\)\S* ", "", result.stdout))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROBE_DIR", str(tmp_path))


def test_the_console_has_a_block_a_line_for_each_step_and_a_last_block(run):
    [(first, steps, last)] = re.findall(r"(?s)training begins =+\n(.*?)\n=+\n(.*)has ended =+\n(.*?)\n=+\n", run.log)
    assert "Method: auto on " in first
    assert "Oracles of mine: 4 of 4 checked will train, such as '=a', from " in first
    assert "Oracles of math_dapo: 0 of 2 checked will train; 2 withheld, because this is maths data" in first
    assert "shared_prompt is on" in first
    assert f"Metrics: {run.folder}/my run/metrics.jsonl\nCheckpoints: {run.folder}/my run, every 1 " in first
    assert "imitates nothing, because no data source has" in last

    logged = {line["step"]: line["data"] for line in run.read("my run/metrics.jsonl")}
    lines = re.findall(r"(?m)^step [12]/2 .*", steps)
    for step, line in zip((1, 2), lines, strict=True):
        reward, length = logged[step]["critic/score/mean"], logged[step]["response_length/mean"]
        assert line.startswith(f"step {step}/2 | RL | reward {reward:.3f} | length {length:.0f} | oracles 4/")
        assert len(logged[step]) > 100
    assert "0:00:00 left | validation " in lines[1]
    assert max(map(len, steps.splitlines())) < 400


def test_the_oracles_advantage_is_logged_as_it_trains(run):
    rows = [row for path in run.folder.glob("train-*.jsonl") for call in read_json_lines(path) for row in call]
    trained = [r["advantages"][0] for r in rows if r["step"] == 1 and not r["is_padding"] and len(r["responses"]) == 3]
    [logged] = [line["data"] for line in run.read("my run/metrics.jsonl") if line["step"] == 1]
    assert len(trained) == 4
    assert logged["orarl/oracle_advantage_mean"] == pytest.approx(sum(trained) / 4)
    assert logged["orarl/oracle_advantage_mean"] > logged["orarl/oracle_advantage_capped_mean"] + 1


def test_the_printed_commands_run_and_the_report_takes_the_run_s_folder(run):
    commands = re.findall(r"(?m) with: orarl (.*)$", run.log)
    assert [main(shlex.split(command)) for command in commands] == [0, 0]
    [found] = find_runs([run.folder / "my run"])
    assert (found.record.method, found.validation.keys()) == ("auto", {0, 2})
    assert (
        load_file(run.folder / "my run/model/model.safetensors").keys()
        == load_file(run.folder / "model/model.safetensors").keys()
    )


def test_the_export_has_the_log_probs_that_the_trainer_computed_with_the_checkpoint(run):
    assert main(["export", str(run.folder / "my run/global_step_1"), "--out", "exported"]) == 0
    model, start = AutoModelForCausalLM.from_pretrained("exported"), make_model()
    rows = [row for path in run.folder.glob("train-*.jsonl") for call in read_json_lines(path) for row in call]
    moved = []
    for sample in (sample for sample in rows if sample["step"] == 2 and not sample["is_padding"]):
        tokens, trained = (sample["prompts"], sample["responses"]), torch.tensor(sample["old_log_probs"])
        torch.testing.assert_close(response_log_probs(model, *tokens, TEMPERATURE), trained, rtol=0, atol=2e-5)
        moved.append((response_log_probs(start, *tokens, TEMPERATURE) - trained).abs().max())
    assert max(moved) > 0.01


def test_eval_agrees_with_the_run_s_validation_without_any_flag(run, capsys):
    data = ["--data", str(run.folder / "val.parquet")]
    assert main(["eval", "--model", str(run.folder / "my run"), *data, "--out", "out.jsonl", "--json"]) == 0
    scores, logged = json.loads(capsys.readouterr().out), run.read("my run/metrics.jsonl")[-1]["data"]
    for source in ("mine", "math_dapo"):
        assert scores[source]["reward"] == pytest.approx(logged[f"val-core/{source}/acc/mean@1"])
    validated = sorted(line["output"] for line in run.read("validation/2.jsonl"))
    assert sorted(line["response"] for line in read_json_lines(Path("out.jsonl"))) == validated

    if (saved := run.folder / "my run/global_step_2/actor/huggingface").joinpath("model.safetensors").exists():
        assert main(["eval", "--model", str(saved), *data, "--reward", str(PROBES / "reward.py")]) == 1
        assert "which would be random" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("lora", [(), LORA], ids=["full", "lora"])
def test_a_model_that_reads_video_is_exported_with_its_processor(tmp_path, lora):
    save_model(tmp_path / "model")
    write_media(tmp_path)
    assert main(["data", "prepare", str(write_records(tmp_path / "all.jsonl", RECORDS)), "--out", "train.parquet"]) == 0
    sizes = "data.train_batch_size=2", "data.max_prompt_length=1024", "data.max_response_length=256"
    others = "data.val_files=train.parquet", "trainer.total_training_steps=1", "actor_rollout_ref.rollout.n=2"
    saving = "trainer.save_freq=1", "trainer.default_local_dir=run", "actor_rollout_ref.model.external_lib=null"
    run = run_verl(tmp_path, "+orarl=[cpu,tasks,sft]", *TINY_RUN, *sizes, *others, *saving, *lora, TWO_RANKS, KEEP_BARE)
    assert run.status == 0, run.log[-8000:]
    assert main(["export", "run", "--out", "exported"]) == 0

    start, trained = (AutoModelForImageTextToText.from_pretrained("model") for _ in range(2))
    if lora:
        trained = get_peft_model(trained, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    shards = [torch.load(path, weights_only=False) for path in sorted(tmp_path.glob("run/*/actor/model_world*.pt"))]
    trained.load_state_dict({name: torch.cat([shard[name].to_local() for shard in shards]) for name in shards[0]})
    processor = AutoProcessor.from_pretrained("exported")
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "When?"}]}]
    text, frames = processor.apply_chat_template(chat, tokenize=False), torch.arange(4 * 3 * 64 * 64).view(4, 3, 64, 64)
    inputs = processor(text=[text], videos=[(frames % 251).byte()], do_sample_frames=False, return_tensors="pt")
    exported = AutoModelForImageTextToText.from_pretrained("exported")
    ours, theirs, before = (model.eval()(**inputs).logits.log_softmax(-1) for model in (exported, trained, start))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)
    assert (ours - before).abs().max() > 1e-3
