"""The self-check in our worker. A path is broken on purpose, on the last rank alone."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest
import torch

from orarl import OraRLError
from orarl.config import read_settings
from orarl.integrations.verl_plugin.worker.token_rows import SkippedPass
from orarl.models.passes import packing, recurrence, response_head, sharing
from orarl.models.passes.packing import Branches
from tests.architectures import make_architecture, make_mixed_groups, policy_gradient
from tests.distributed.working import (
    ACTOR,
    FAST,
    log_prob_pass,
    record_gradients,
    save,
    self_check,
    start_worker,
    update,
    whole,
)
from tests.whole_batch import assert_same_gradient

MODEL = make_architecture("llama")
ROWS = make_mixed_groups(MODEL)[::-1]  # the check takes the first group, which then has long answers
BFLOAT16 = f"{ACTOR}.fsdp_config.mixed_precision.param_dtype=bf16"


def with_positions_along_the_pack(worker):
    """A later response then stands too far from its prompt."""

    def pack(rows):
        packed = packing.pack(rows)
        return packed._replace(position_ids=torch.arange(packed.input_ids.numel()).to(packed.position_ids)[None])

    return mock.patch.object(sharing, "pack", pack)


def with_rows_that_see_each_other(worker):
    def pack(rows):
        packed = packing.pack(rows)
        return packed._replace(branches=Branches([(packed.input_ids.numel(), [0])]))

    return mock.patch.object(sharing, "pack", pack)


def with_chunks_read_backwards(worker):
    return mock.patch.object(response_head, "checkpoint", lambda read, states, part, **_: read(states.flip(0), part))


def with_dropout_that_the_config_does_not_name(worker):
    def drop(module, inputs, output):
        return torch.nn.functional.dropout(output, 0.3, module.training)

    return worker.actor.engine.module.get_decoder().layers[0].mlp.register_forward_hook(drop)


def on_the_last_rank(rank, fault, worker):
    return fault(worker) if rank.number == rank.count - 1 else contextlib.nullcontext()


def random_state(rank):
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if rank.device == "cuda" else [])]
    return [state.tolist() for state in states], random.getstate(), np.random.get_state()[1].tolist()


def check_sound_paths_pass_and_stay_on(rank):
    for overrides, largest in (((), 1e-5), ((BFLOAT16,), 0.02)):
        worker, _ = start_worker(rank, MODEL, *overrides)
        [verdict] = self_check(worker, ROWS)
        assert (verdict.faults, worker.actor.passes.speed) == ({}, FAST)
        assert verdict.error < largest


def check_a_broken_path_is_turned_off_on_all_ranks_and_the_gradient_is_then_right(rank):
    expected = policy_gradient(MODEL, ROWS)
    for path, fault in {
        "shared_prompt": with_positions_along_the_pack,
        "response_logits": with_chunks_read_backwards,
    }.items():
        worker, _ = start_worker(rank, MODEL)
        gradients = record_gradients(worker)
        with on_the_last_rank(rank, fault, worker):
            [verdict] = self_check(worker, ROWS)
            update(worker, rank, ROWS, skipped_pass=SkippedPass(None))
        assert list(verdict.faults) == [path]
        assert verdict.error > 0.01
        assert set(worker.actor.passes.speed.paths) == set(FAST.paths) - {path}
        assert_same_gradient(gradients.pop(), expected)


def check_hybrid_and_windowed_models_pass_until_their_own_part_is_broken(rank):
    def from_no_state(rule, sequences, states, sound=recurrence.recur_in_batches):
        return sound(rule, sequences, states and [torch.zeros_like(state) for state in states])

    without_states = mock.patch.object(recurrence, "recur_in_batches", from_no_state)
    without_windows = mock.patch.object(Branches, "find_window", return_value=None)
    faults = {"qwen3_5": without_states, "qwen3_next": without_states}
    for kind, fault in (faults | {"gemma3": without_windows, "gpt_oss": without_windows}).items():
        model = make_architecture(kind, is_tied=True)
        rows = make_mixed_groups(model)[::-1]
        attention = "actor_rollout_ref.model.override_config.attn_implementation=eager"
        worker, _ = start_worker(rank, model, attention)
        assert self_check(worker, rows)[0].faults == {}, kind
        with fault:
            assert list(self_check(worker, rows)[0].faults) == ["shared_prompt"], kind


def check_a_fault_stands_out_from_the_rounding_of_bfloat16(rank):
    worker, _ = start_worker(rank, MODEL, BFLOAT16)
    with on_the_last_rank(rank, with_rows_that_see_each_other, worker):
        assert list(self_check(worker, ROWS)[0].faults) == ["shared_prompt"]


def check_hidden_dropout_brings_back_the_old_pass_and_no_weight_or_random_state_changes(rank):
    worker, _ = start_worker(rank, MODEL)
    before = whole(worker), random_state(rank)
    with on_the_last_rank(rank, with_dropout_that_the_config_does_not_name, worker):
        [verdict] = self_check(worker, ROWS)
    assert list(verdict.faults) == ["skip_old_pass"]
    assert whole(worker).equal(before[0])
    assert random_state(rank) == before[1]
    assert all(weight.grad is None for weight in worker.actor.engine.module.parameters())


def check_the_reference_and_the_teacher_lose_a_broken_path_too(rank):
    teacher = {"path": save(rank, "teacher", make_architecture("qwen3", seed=1))}
    objective = read_settings({"teacher": teacher, "opd": {"weight": 1}}).objective
    reference = "actor_rollout_ref.ref.strategy=fsdp2", "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=2"
    worker, _ = start_worker(rank, MODEL, *reference, objective=objective, role="actor_rollout_ref")
    sound = log_prob_pass(worker, rank, ROWS, 1.0, of_reference=True)
    with on_the_last_rank(rank, with_positions_along_the_pack, worker):
        faults = {verdict.model: list(verdict.faults) for verdict in self_check(worker, ROWS)}
        assert faults == {"actor": ["shared_prompt"], "teacher": ["shared_prompt"]}
        torch.testing.assert_close(log_prob_pass(worker, rank, ROWS, 1.0, of_reference=True), sound, atol=1e-5, rtol=0)
        assert [verdict.model for verdict in self_check(worker, ROWS)] == ["actor"]


def check_a_path_that_crashes_stops_the_run_and_names_its_switch(rank):
    worker, _ = start_worker(rank, MODEL)
    with (
        mock.patch.object(sharing, "pack", side_effect=KeyError("layer")),
        pytest.raises(OraRLError, match=r"KeyError\('layer'\).* \+\+algorithm.orarl.speed.shared_prompt=false"),
    ):
        self_check(worker, ROWS)
