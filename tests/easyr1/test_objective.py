"""The anchor, demonstrations and the guards through EasyR1's `fit`, against their plain definitions."""

import copy

import pytest
import torch

from orarl.config import read_settings
from tests.annotated import write_records
from tests.easyr1.launching import ACTOR, PACKED, RATE, TEMPERATURE
from tests.easyr1.test_scripted import OURS, SELECTED, assert_gradient, is_oracle, log_probs, run_script, tokenizer
from tests.plain_objective import PlainTeacher, exact_kl, offline_terms, rollout_terms
from tests.tiny_model import make_model, make_teacher, save_tiny_model

TWO_RANKS = (
    "trainer.n_gpus_per_node=2",
    "algorithm.disable_kl=true",
    f"{ACTOR}.micro_batch_size_per_device_for_update=2",
    f"{ACTOR}.micro_batch_size_per_device_for_experience=2",
)
DEMONSTRATIONS = [
    {"prompt": "Six times seven?", "response": "42"},
    {"prompt": "Name a colour.", "response": "Green, or blue.", "weight": 0.6},
    {"prompt": "?", "response": "No."},
]


def encoded(default_weight):
    return [
        (
            tokenizer.encode(f"<turn>{row['prompt']}<end><turn>"),
            tokenizer.encode(f"{row['response']}<end>"),
            row.get("weight", default_weight),
        )
        for row in DEMONSTRATIONS
    ]


def take_step(model, optimizer, gradient):
    """Use the run's own gradient, since Adam magnifies rounding."""
    torch.nn.utils.vector_to_parameters(gradient.double(), [weight.grad for weight in model.parameters()])
    optimizer.step()


@pytest.mark.parametrize(
    "setting", [f"{ACTOR}.dynamic_batching=false", PACKED, f"{ACTOR}.ulysses_size=2"], ids=["padded", "packed", "split"]
)
def test_every_term_after_a_warm_up_and_the_exact_kl(tmp_path, setting):
    """Three demonstrations leave one of the two ranks with padding."""
    save_tiny_model(tmp_path / "teacher", make_teacher())
    write_records(tmp_path / "shown.jsonl", DEMONSTRATIONS)
    section = {
        "teacher": {"path": "teacher"},
        "opd": {"weight": 0.3, "task_weight": 0.5},
        "anchor": {"weight": 0.5},
        "offline": {"path": "shown.jsonl", "weight": 0.15, "preferred_weight": 0.4, "batch_size": 3, "warmup_steps": 1},
        "guards": {"kl_every": 1, "kl_rows": 100},
    }
    settings, is_split = [setting], "ulysses" in setting
    if is_split:  # sequence parallelism allows no term that reads the logits
        del section["anchor"], section["guards"], section["offline"]["preferred_weight"]
        settings.append(PACKED)
    objective = read_settings(section).objective
    ours = [f"{OURS}.{name}.{key}={value}" for name, values in section.items() for key, value in values.items()]
    run = run_script(tmp_path, SELECTED, *TWO_RANKS, *ours, *settings)
    (warm_up_gradient, gradient), [rows] = run.gradients(), run.updates()
    if is_split:  # both GPUs hold all rows
        rows = rows[: len(rows) // 2]
    model, teacher = make_model().double(), PlainTeacher(make_teacher(), TEMPERATURE)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)

    loss, first = offline_terms(model, teacher, encoded(0.15), objective.offline.preferred_weight)
    assert_gradient(model, loss, warm_up_gradient)
    take_step(model, optimizer, warm_up_gradient)

    plain = [
        {
            "prompts": row["prompt"],
            "responses": row["response"],
            "response_mask": [1] * len(row["response"]),
            "old_log_probs": log_probs(model, row).tolist(),
            "is_oracle": is_oracle(row),
        }
        for row in rows
    ]
    policy = -torch.cat([row["advantage"] * log_probs(model, row) for row in rows]).mean()  # with the task's weight
    taught, metrics = rollout_terms(model, teacher, plain, TEMPERATURE, objective)
    shown, offline_metrics = offline_terms(model, teacher, encoded(0.15), objective.offline.preferred_weight)
    assert_gradient(model, policy + taught + shown, gradient)

    before = copy.deepcopy(model)
    take_step(model, optimizer, gradient)
    metrics |= offline_metrics | {"offline/warmup_nll_first": first["offline/nll"], "guards/skipped_updates": 0}
    if not is_split:
        rollouts = [row for row in plain if not row["is_oracle"]]
        metrics["guards/exact_kl"] = exact_kl(before, model, rollouts, TEMPERATURE)
    assert {name: run.steps[1][name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-5)


def test_a_loss_that_is_not_finite_is_traced_and_skipped_up_to_the_limit(tmp_path):
    """The teacher cannot read the letter `G`, which only the first prompt has."""
    teacher = make_teacher()
    teacher.get_input_embeddings().weight.data[tokenizer.encode("G")] = torch.nan
    save_tiny_model(tmp_path / "teacher", teacher)
    ours = f"{OURS}.teacher.path=teacher", f"{OURS}.opd.weight=1", f"{OURS}.guards.on_nonfinite=skip"
    limits = f"{OURS}.guards.max_skips=1", "trainer.max_steps=2", f"{ACTOR}.dynamic_batching=false"
    run = run_script(tmp_path, SELECTED, *TWO_RANKS, *ours, *limits, status=1)
    assert "The loss is not finite in step 1, update 1: the term `opd` on [prompt 1 of the step: " in run.log
    assert "`policy` on" not in run.log
    assert "guards.max_skips=1 allows no more skips" in run.log
    assert run.steps[1]["guards/skipped_updates"] == 1
    assert "actor/pg_loss" not in run.steps[1]
    assert not (tmp_path / "gradients.jsonl").exists()  # the optimizer never stepped

    files = [torch.load(path, weights_only=True) for path in tmp_path.glob("run/nonfinite/step_1_update_1/rank_*.pt")]
    saved = [row for file in files for row in file["rows"]]
    assert sorted(row["response"].tolist() for row in saved) == sorted(row["response"] for row in run.updates()[0])
    bad = [row["sample"] for row in saved if not row["is_oracle"] and row["teacher_log_probs"].isnan().any()]
    assert [name.startswith("prompt 1 of") for name in bad] == [True] * 3
