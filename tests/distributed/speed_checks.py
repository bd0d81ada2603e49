"""Each fast path in our worker, on FSDP2 and under gradient checkpointing, against each row alone."""

import itertools
from unittest import mock

import pytest
import torch
from shared_pass import SharedPass
from tensordict import TensorDict
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode
from verl import DataProto
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils import tensordict_utils
from verl.utils.flops_counter import FlopsCounter
from verl.workers.utils.padding import no_padding_2_padding

from orarl.config import SpeedSettings
from orarl.integrations.verl_plugin.worker.ray_worker import count_teraflops
from orarl.integrations.verl_plugin.worker.token_rows import SkippedPass
from orarl.models.passes.packing import pack
from tests.architectures import make_architecture, make_groups, plain_log_probs, plain_logits, policy_gradient
from tests.distributed.objective_checks import EVERY_TERM, PACKED, TEMPERATURE, WARM, assert_plain, objective_of
from tests.distributed.working import ACTOR, MICRO_BATCHES, hand_out, record_gradients, save, start_worker, update
from tests.plain_objective import PlainTeacher
from tests.tiny_model import make_model, make_teacher
from tests.token_rows import token_row
from tests.whole_batch import assert_same_gradient, whole_batch_gradient

FUSED = "actor_rollout_ref.model.use_fused_kernels=true"
ONE_UPDATE = {"temperature": TEMPERATURE, "skipped_pass": SkippedPass(None)}
SIZES = [*MICRO_BATCHES[:2], {"use_dynamic_bsz": True, "max_token_len_per_gpu": 60}]


def assert_policy_gradient(rank, model, *overrides, speed, sizes=SIZES[1:2]):
    rows = make_groups(model)
    expected = policy_gradient(model, rows, TEMPERATURE)
    worker, _ = start_worker(rank, model, *overrides, speed=speed)
    gradients = record_gradients(worker)
    for options in sizes:
        metrics = update(worker, rank, rows, **ONE_UPDATE, **options)
        assert_same_gradient(gradients.pop(), expected)
    return metrics


def check_every_combination_of_the_switches_and_any_micro_batch(rank):
    for logits, shares in itertools.product((False, True), repeat=2):
        assert_policy_gradient(rank, make_architecture("llama"), speed=SpeedSettings(True, logits, shares), sizes=SIZES)
    assert_policy_gradient(rank, make_architecture("llama"), PACKED, speed=SpeedSettings(shared_prompt=False))


def check_images_and_video(rank):
    for kind in ("qwen3_vl", "qwen2_5_vl"):
        model = make_architecture(kind, is_tied=kind == "qwen3_vl")
        assert_policy_gradient(rank, model, PACKED, speed=SpeedSettings(), sizes=SIZES[:2])


def check_each_prompt_and_each_distinct_response_is_computed_once(rank):
    metrics = assert_policy_gradient(rank, model := make_architecture("qwen2"), speed=SpeedSettings())
    distinct = {(row["group"], *row["responses"]) for row in make_groups(model)}
    assert metrics["speed/computed_tokens"] == 30 + 30 + 1 + 9 + sum(len(row) - 1 for row in distinct)


def check_models_that_cannot_share_still_get_logits_at_their_responses_only(rank):
    stretching = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    for kind, changes in {"gemma2": {"final_logit_softcapping": 2.0}, "mistral": stretching}.items():
        model = make_architecture(kind, attn_logit_softcapping=None, **changes)
        assert "speed/computed_tokens" not in assert_policy_gradient(rank, model, speed=SpeedSettings())


def check_verl_s_fused_kernels_get_the_response_positions(rank):
    model = make_architecture("qwen3", is_tied=True)
    for logits, shares in ((True, True), (True, False), (False, True)):
        assert_policy_gradient(rank, model, FUSED, speed=SpeedSettings(True, logits, shares))


def check_a_log_prob_pass_returns_each_row_s_own_values_in_order(rank):
    model = make_architecture("qwen3_vl")
    rows = make_groups(model)
    worker, _ = start_worker(rank, model)
    data, layout = hand_out(rank, rows, None, shares=True)
    tensordict_utils.assign_non_tensor(data, temperature=TEMPERATURE, calculate_entropy=True, compute_loss=False)
    output = worker.compute_log_prob(data)
    found = (no_padding_2_padding(output[name], data) for name in ("log_probs", "entropy"))
    for number, log_probs, entropy in zip(layout.rows.reshape(rank.count, -1)[rank.number], *found, strict=True):
        expected = Categorical(logits=plain_logits(model, rows[number]).detach() / TEMPERATURE)
        length = len(tokens := torch.tensor(rows[number]["responses"]))
        torch.testing.assert_close(
            (log_probs[:length], entropy[:length]), (expected.log_prob(tokens), expected.entropy())
        )


def check_the_update_corrects_and_describes_its_rollouts_as_verl_does_after_an_old_pass(rank):
    model, random = make_model(), torch.Generator().manual_seed(0)
    rows = [row | {"is_oracle": number < 4} for number, row in enumerate(make_groups(model))]
    old = [plain_log_probs(model, row, TEMPERATURE).detach() for row in rows]
    for row, own in zip(rows, old, strict=True):
        row["rollout_log_probs"] = (
            (own + 0.3 * torch.randn(len(own), generator=random)) * (not row["is_oracle"])
        ).tolist()
    columns = {name: [torch.tensor(row[name]) for row in rows[4:]] for name in ("response_mask", "rollout_log_probs")}
    columns = {name: pad_sequence(each, True) for name, each in (columns | {"old_log_probs": old[4:]}).items()}
    entropy = torch.cat([Categorical(logits=plain_logits(model, row) / TEMPERATURE).entropy() for row in rows[4:]])

    worker, actor = start_worker(rank, model, f"{ACTOR}.entropy_coeff=0.1")
    gradients = record_gradients(worker)
    for settings in (
        {"rollout_is": "sequence", "rollout_rs": "token_k1", "rollout_rs_threshold": 1.4},
        {"bypass_mode": True},
    ):
        passed, expected = [row | {"old_log_probs": own.tolist()} for row, own in zip(rows, old, strict=True)], {}
        if "bypass_mode" in settings:
            passed[4:] = [row | {"old_log_probs": row["rollout_log_probs"]} for row in rows[4:]]
        else:
            batch, expected = compute_rollout_correction_and_add_to_batch(
                DataProto(TensorDict(columns, len(old) - 4)), settings
            )
            expected["actor/entropy"] = entropy.mean().item()
            assert 0 < batch.batch["response_mask"].sum() < len(entropy)
            for row, name in itertools.product(passed, ("response_mask", "rollout_is_weights")):
                ones, place = row["responses"], passed.index(row) - 4
                row[name] = [1] * len(ones) if place < 0 else batch.batch[name][place, : len(ones)].tolist()
        options = {"skipped_pass": SkippedPass(settings), "calculate_entropy": True, "micro_batch_size_per_gpu": 2}
        metrics = update(worker, rank, rows, temperature=TEMPERATURE, **options)
        assert_same_gradient(
            gradients.pop(), whole_batch_gradient(make_model().double(), passed, actor, TEMPERATURE)[0]
        )
        assert {name: metrics[f"={name}"] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def check_the_teacher_s_terms_are_the_same_without_the_fast_paths(rank):
    objective = objective_of(EVERY_TERM, save(rank, "teacher", make_teacher()))
    for overrides in ((), (PACKED,)):
        worker, actor = start_worker(
            rank, make_model(), WARM, *overrides, objective=objective, speed=SpeedSettings(False, False, False)
        )
        assert_plain(
            rank, worker, actor, PlainTeacher(make_teacher(), TEMPERATURE), objective, micro_batch_size_per_gpu=None
        )


def check_several_updates_are_the_same_with_an_old_pass_over_the_later_rows_alone(rank):
    model = make_architecture("qwen3_vl")
    rows = make_groups(model)[:9]
    passed = [row | {"old_log_probs": plain_log_probs(model, row, TEMPERATURE).tolist()} for row in rows]
    rate = f"{ACTOR}.optim.lr=0.003", f"{ACTOR}.optim.optimizer=SGD"
    for speed, shuffles in ((SpeedSettings(), False), (SpeedSettings().only("skip_old_pass"), True)):
        results = []
        for given, skipped in ((passed, None), (rows, SkippedPass(None))):
            worker, _ = start_worker(rank, model, PACKED, *rate, speed=speed)
            gradients = record_gradients(worker, steps=True)
            options = {"mini_batch_size": rank.count, "epochs": 2, "dataloader_kwargs": {"shuffle": shuffles}}
            metrics = update(worker, rank, given, temperature=TEMPERATURE, skipped_pass=skipped, **options)
            results.append((gradients, metrics["actor/ppo_kl"]))
        (expected, kl), (found, own_kl) = results
        assert len(found) >= 6
        assert (own_kl, abs(kl) > 1e-4) == (pytest.approx(kl, abs=1e-5), True)
        for one, other in zip(found, expected, strict=True):
            assert_same_gradient(one, other)
        entropy = torch.cat([Categorical(logits=plain_logits(model, row) / TEMPERATURE).entropy() for row in rows])
        assert metrics["=actor/entropy"] == pytest.approx(entropy.mean().item(), rel=1e-5)


def check_the_utilization_counts_the_operations_that_torch_counts(rank):
    model = make_architecture("llama", hidden_size=512, intermediate_size=1024, vocab_size=2048)
    rows = [token_row(row, "cpu") for row in make_groups(model)]
    counter, speed = FlopsCounter(model.config), SpeedSettings()
    with FlopCounterMode(display=False) as counted:
        SharedPass(model).log_probs(model, rows).sum().backward()
    tokens = pack(rows).input_ids.numel()
    embedding = 6 * 2048 * 512 * tokens  # verl counts the look-up as a product, and so do we
    assert 1e12 * count_teraflops(counter, rows, speed) == pytest.approx(counted.get_total_flops() + embedding, rel=0.1)

    logged = []
    for paths in (speed, speed.only()):
        worker, _ = start_worker(rank, model, speed=paths)
        with mock.patch("codetiming.Timer.stop", lambda timer: setattr(timer, "last", 1.0)):
            logged.append(update(worker, rank, make_groups(model), **ONE_UPDATE)["mfu"])
    share = count_teraflops(counter, rows, speed) / counter.estimate_flops([len(row.tokens) for row in rows], 1)[0]
    assert logged[0] / logged[1] == pytest.approx(share, rel=0.1)
    assert share < 0.6
