"""The teacher and each optional term in our worker, against their plain definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from verl.workers.engine_workers import ActorRolloutRefWorker

from orarl import OraRLError
from orarl.config import read_settings
from orarl.losses.anchor import LOG_FLOOR
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.instructions import Instructions
from tests.distributed.own_checks import random_values
from tests.distributed.working import (
    ACTOR,
    MICRO_BATCHES,
    PLAIN,
    make_rows,
    record_gradients,
    save,
    start_worker,
    update,
    whole,
)
from tests.plain_objective import PlainTeacher, gradient_of, offline_terms, rollout_terms
from tests.tiny_model import END, IMAGE, SPECIAL, make_model, make_teacher, make_tokenizer, make_vision_model
from tests.whole_batch import assert_same_gradient, whole_batch_gradient

TEMPERATURE = 0.7
WARM = f"actor_rollout_ref.rollout.temperature={TEMPERATURE}"
DYNAMIC = f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=24"
PACKED = "actor_rollout_ref.model.use_remove_padding=true"  # as on a GPU
TERMS = [
    {"opd": {"weight": 1, "task_weight": 0, "advantage_clip": 3}},
    {"anchor": {"weight": 0.5}},
    {"anchor": {"weight": 0.5, "reverse": True}},
    {"offline": {"path": "-", "weight": 0.15}},
    {"offline": {"path": "-", "preferred_weight": 0.4}},
]
EVERY_TERM = {
    "opd": {"weight": 0.3, "task_weight": 0.5},
    "anchor": {"weight": 0.5},
    "offline": {"path": "-", "weight": 0.15, "preferred_weight": 0.4},
}
EXAMPLES = [
    EncodedDemonstration(f"line {number}", np.array(row["prompts"]), np.array([*row["responses"], END]), weight)
    for number, (row, weight) in enumerate(zip(make_rows(8)[5:], [None, 0.6, None], strict=True), 1)
]


def objective_of(terms, path, **teacher):
    return read_settings({**terms, "teacher": {"path": path, **teacher}}).objective


def mixed_rows():
    """With two oracles, a rejected token, an ended turn and a prompt of the teacher's own."""
    rows = [row | {"is_oracle": number in (1, 4)} for number, row in enumerate(make_rows(5, TEMPERATURE))]
    rows[0]["response_mask"][0], rows[3]["responses"][-1] = 0, END
    rows[2]["teacher_prompt"] = list(range(10, 40))
    for number, row in enumerate(rows):
        row["rollout_is_weights"] = [1 + number / 8] * len(row["responses"])
    return rows


def assert_plain(rank, worker, actor, teacher, objective, ratio_bounds=None, **options):
    model, rows, offline = make_model().double(), mixed_rows(), objective.offline
    examples = EXAMPLES if offline.path else []
    tokens = sum(len(row["responses"]) for row in rows)  # verl's count here has no rejected token
    expected = (
        whole_batch_gradient(model, rows, actor, TEMPERATURE)[0] * objective.opd.task_weight * tokens / (tokens - 1)
    )
    loss, expected_metrics = rollout_terms(model, teacher, rows, TEMPERATURE, objective, ratio_bounds)
    if examples:
        plain = [(e.prompt.tolist(), e.response.tolist(), e.weight or offline.weight) for e in examples]
        offline_loss, offline_metrics = offline_terms(model, teacher, plain, offline.preferred_weight)
        loss, expected_metrics = loss + offline_loss, expected_metrics | offline_metrics
    expected += gradient_of(loss, model)

    gradients = record_gradients(worker)
    metrics = update(worker, rank, rows, None, objective, examples, TEMPERATURE, **options)
    for gradient in gradients:
        assert_same_gradient(gradient, expected)
    assert len(gradients) == options.get("epochs", 1)
    assert {name: metrics[name] for name in expected_metrics} == pytest.approx(expected_metrics, rel=1e-4, abs=1e-5)


def check_each_term_alone_and_all_together_at_any_micro_batch_size(rank):
    path = save(rank, "teacher", make_teacher())
    every = objective_of(EVERY_TERM, path)
    worker, actor = start_worker(rank, make_model(), WARM, f"{ACTOR}.clip_ratio_high=0.28", objective=every)
    teacher = PlainTeacher(make_teacher(), TEMPERATURE)
    for terms in TERMS:
        assert_plain(rank, worker, actor, teacher, objective_of(terms, path))
    for options in MICRO_BATCHES:
        assert_plain(rank, worker, actor, teacher, every, **options)
    assert_plain(rank, worker, actor, teacher, every, ratio_bounds=(0.8, 1.28), epochs=2)
    shards = [weight.to_local().numel() for weight in worker.actor.teacher.engine.module.parameters()]
    assert sum(shards) == pytest.approx(make_teacher().num_parameters() / rank.count, rel=0.05)


def check_other_architectures_vocabularies_and_ends_of_turn(rank):
    size, turn = len(make_tokenizer()), SPECIAL.index("<turn>")
    for model, end, overrides, settings in (
        (make_teacher("gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=None), END, DYNAMIC, {}),
        (make_teacher("granite", logits_scaling=3.0, vocab_size=size + 27), END, (), {"offload": True}),
        (make_teacher("qwen3"), END, [PACKED], {}),
        (make_teacher("lfm2", layer_types=["conv", "full_attention", "conv"]), END, [PACKED], {}),  # must not be packed
        (make_teacher("gpt2", eos_token_id=turn), turn, (), {"temperature": 1.3}),
    ):
        path = save(rank, model.config.model_type, model, make_tokenizer(end=SPECIAL[end]))
        objective = objective_of(EVERY_TERM, path, **settings)
        worker, actor = start_worker(rank, make_model(), WARM, *overrides, objective=objective)
        assert_plain(rank, worker, actor, PlainTeacher(model, settings.get("temperature", TEMPERATURE), end), objective)


def check_a_teacher_whose_logits_are_not_understood_is_refused(rank):
    objective = objective_of(TERMS[0], save(rank, "teacher", make_teacher()))
    worker, _ = start_worker(rank, make_model(), objective=objective)
    worker.actor.teacher.engine.module.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.01)
    with pytest.raises(OraRLError, match="LlamaForCausalLM cannot be a teacher"):
        update(worker, rank, make_rows(4), None, objective)


def check_the_student_may_sample_padding_that_the_teacher_lacks(rank):
    size = len(make_tokenizer())
    terms = {"opd": {"weight": 1}, "anchor": {"weight": 1, "reverse": True}}
    objective = objective_of(terms, save(rank, "teacher", make_teacher()))
    worker, _ = start_worker(rank, make_teacher(vocab_size=size + 27), objective=objective)
    one = {"prompts": [5], "response_mask": [1], "advantages": [0.0], "old_log_probs": [0.0]}
    metrics = update(worker, rank, [one | {"responses": [size + 3]}], None, objective)
    assert (metrics["opd/teacher_logp_mean"], metrics["opd/advantage_mean"]) == (pytest.approx(LOG_FLOOR), -10)
    assert metrics["anchor/kl"] < 100
    assert metrics["grad_norm"] > 0


def check_a_teacher_equal_to_the_student_teaches_nothing(rank):
    image = {"pixel_values": random_values(4, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    with_image = [row | {"prompts": [7, IMAGE, *row["prompts"][2:]]} for row in make_rows(3)]
    for make, rows, media in ((make_model, make_rows(5), None), (make_vision_model, with_image, image)):
        terms = {"opd": {"weight": 1, "task_weight": 0}, "anchor": {"weight": 1}}
        objective = objective_of(terms, save(rank, f"same_{make.__name__}", make()))
        worker, _ = start_worker(rank, make(), WARM, objective=objective)
        metrics = update(worker, rank, rows, media, objective, temperature=TEMPERATURE)
        names = "opd/advantage_mean", "opd/advantage_std", "anchor/kl", "grad_norm"
        assert [metrics[name] for name in names] == pytest.approx([0] * 4, abs=1e-5)


def check_in_bfloat16_too_up_to_rounding(rank):
    objective = objective_of(EVERY_TERM, save(rank, "same", make_model()))
    half = f"{ACTOR}.fsdp_config.mixed_precision.param_dtype=bf16"
    worker, _ = start_worker(rank, make_model(), WARM, PACKED, half, objective=objective)
    metrics = update(worker, rank, make_rows(5), None, objective, EXAMPLES, TEMPERATURE)
    assert {weight.dtype for weight in worker.actor.teacher.engine.module.parameters()} == {torch.bfloat16}
    assert [metrics[name] for name in ("opd/advantage_mean", "opd/advantage_std")] == pytest.approx([0, 0], abs=0.03)
    assert metrics["anchor/kl"] == pytest.approx(0, abs=1e-3)
    # Rounded rotary frequencies would show only in long rows.
    buffers = [dict(part.engine.module.named_buffers()) for part in (worker.actor, worker.actor.teacher)]
    assert buffers[0]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)


def check_with_all_weights_0_the_gradient_is_stock_s_to_the_bit(rank):
    objective = objective_of({name: {"weight": 0} for name in ("opd", "anchor", "offline")}, "never-loaded")
    gradients = []
    for options in ({"objective": objective, "speed": PLAIN}, {"kind": ActorRolloutRefWorker}):
        worker, _ = start_worker(rank, make_model(), f"{ACTOR}.use_kl_loss=true", **options)
        recorded = record_gradients(worker)
        update(worker, rank, make_rows(8), None, objective)
        gradients += recorded
    assert gradients[0].any()
    assert torch.equal(*gradients)


def check_the_warm_up_trains_while_the_schedule_stands_at_0(rank):
    optimiser = "optimizer=SGD", "lr=0.1", "weight_decay=0", "clip_grad=1000", "lr_warmup_steps=5"
    worker, _ = start_worker(rank, make_model(), *(f"{ACTOR}.optim.{setting}" for setting in optimiser))
    objective = read_settings({"offline": {"path": "-", "warmup_steps": 1}}).objective
    before, model, examples = whole(worker), make_model().double(), [replace(e, weight=1.0) for e in EXAMPLES]
    metrics = worker.call_stage("update", Instructions(0, objective, [], 1, examples, str(rank.folder), 0.1), 0)
    loss, expected = offline_terms(model, None, [(e.prompt.tolist(), e.response.tolist(), 1) for e in examples], 0)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(whole(worker), (before - 0.1 * gradient_of(loss, model)).float())
    assert [group["lr"] for group in worker.actor.engine.optimizer.param_groups] == [0]
