"""The bytes that a step's passes allocate at their peak: on our paths, and on stock verl's with the same limit."""

from unittest import mock

import numpy as np
from measuring import peak_bytes
from verl.workers.engine_workers import ActorRolloutRefWorker

from orarl.config import SpeedSettings
from orarl.integrations.verl_plugin.worker.token_rows import SkippedPass
from orarl.models.passes import response_head
from tests.architectures import make_architecture
from tests.distributed.working import ACTOR, FAST, PLAIN, start_worker, update

PACKED = "actor_rollout_ref.model.use_remove_padding=true"
FLASH = "actor_rollout_ref.model.override_config.attn_implementation=flash_attention_2"
TWO_ROWS = {"micro_batch_size_per_gpu": 2}
MOST = 1.01  # a few numbers for each token, such as its entropy and its place in a pack, show in so small a model
# Attention is twice as wide as the model, as in Qwen3-0.6B, and four query heads share each key head. The logits
# outweigh a layer in the first model, and a layer outweighs them in the second.
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 8, "num_key_value_heads": 2}
MODELS = [make_architecture("qwen3", vocab_size=vocabulary, **SIZES) for vocabulary in (3000, 101)]


def at_most(tokens):
    return {"use_dynamic_bsz": True, "max_token_len_per_gpu": tokens}


def make_rows(rank, prompt, response, rollouts, distinct):
    """A group for each rank."""
    random, rows = np.random.default_rng(0), []
    for tokens in random.integers(4, 90, (rank.count, prompt)).tolist():
        for answer in random.integers(4, 90, (distinct, response)).tolist() * (rollouts // distinct):
            row = {"prompts": tokens, "responses": answer, "response_mask": [1] * response}
            rows.append(row | {"advantages": [1.0] * response, "old_log_probs": [-5.0] * response})
    return rows


def peaks(rank, model, cases, skipped_pass=None, overrides=(), **options):
    worker, _ = start_worker(rank, model, PACKED, FLASH, f"{ACTOR}.strategy=fsdp", *overrides, **options)

    def step(rows, sizes):
        update(worker, rank, rows, skipped_pass=skipped_pass, **sizes)

    step(make_rows(rank, 4, 4, 2, 2), TWO_ROWS)  # the optimiser's state and FSDP's buffers are made once
    with mock.patch.object(response_head, "CHUNK_ELEMENTS", {"cpu": 2**28, "gpu": 2**28}):  # no help from chunks
        return np.array([peak_bytes(lambda case=case: step(*case)) for case in cases])


def check_the_fast_paths_need_no_more_than_stock_verl(rank):
    cases = [
        (make_rows(rank, 600, 6, 16, 16), at_most(606)),
        (make_rows(rank, 600, 6, 16, 16), at_most(1212)),  # each response might take a copy of the prompt's keys
        (make_rows(rank, 20, 300, 4, 4), TWO_ROWS),
        (make_rows(rank, 20, 300, 8, 1), TWO_ROWS),  # repeats are computed once, but each has its logits
        (make_rows(rank, 300, 100, 8, 8), at_most(800)),
    ]
    for model in MODELS:
        ratios = peaks(rank, model, cases, SkippedPass(None), speed=FAST)
        ratios = ratios / peaks(rank, model, cases, kind=ActorRolloutRefWorker, speed=PLAIN)
        assert ratios.max() <= MOST, ratios


def check_hybrid_and_windowed_models_need_no_more_than_stock_verl(rank):
    cases = [
        (make_rows(rank, 300, 4, 16, 16), at_most(304)),
        (make_rows(rank, 300, 4, 16, 16), at_most(608)),  # each response takes a state, or a window's keys
        (make_rows(rank, 20, 130, 4, 4), TWO_ROWS),
    ]
    heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 4}
    for kind, changes in {"qwen3_5": heads, "gemma3_text": {"sliding_window": 200}}.items():
        model = make_architecture(kind, vocab_size=3000, **SIZES, **changes)
        ratios = peaks(rank, model, cases, SkippedPass(None), speed=FAST)
        ratios = ratios / peaks(rank, model, cases, kind=ActorRolloutRefWorker, speed=PLAIN)
        assert ratios.max() <= MOST, (kind, ratios)


def check_skipping_the_old_pass_costs_no_memory_on_the_plain_path(rank):
    cases = [(make_rows(rank, 100, 300, 2, 2), TWO_ROWS)]
    ours = peaks(rank, MODELS[0], cases, SkippedPass(None), speed=SpeedSettings().only("skip_old_pass"))
    stock = peaks(rank, MODELS[0], cases, kind=ActorRolloutRefWorker, speed=PLAIN)
    assert ours <= MOST * stock


def check_an_entropy_bonus_takes_no_copy_of_the_logits(rank):
    cases = [(make_rows(rank, 20, 300, 2, 2), TWO_ROWS | {"calculate_entropy": True})]
    with_bonus, without = (
        peaks(rank, MODELS[0], cases, SkippedPass(None), [f"{ACTOR}.entropy_coeff={weight}"]) for weight in (0.01, 0)
    )
    assert with_bonus <= MOST * without
