"""verl's reductions, and our training worker on verl's real FSDP2 engine, on several ranks and without Ray."""

import pytest
import torch
from verl.utils import torch_functional

import orarl
from tests.distributed.own_checks import random_values
from tests.distributed.working import ACTOR, MICRO_BATCHES, make_rows, record_gradients, start_worker, update
from tests.tiny_model import IMAGE, make_model, make_vision_model
from tests.whole_batch import assert_same_gradient, whole_batch_gradient

AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
LOSSES = [
    *(
        [f"loss_agg_mode={mode}", "use_kl_loss=true", "kl_loss_coef=0.3", "clip_ratio_high=0.28"]
        for mode in AGGREGATIONS
    ),
    ["policy_loss.loss_mode=gspo", "loss_agg_mode=seq-mean-token-mean"],
    ["policy_loss.loss_mode=bypass_mode"],
    ["policy_loss.loss_mode=geo_mean"],
]


def check_verl_s_reductions_agree_on_clean_input(rank):
    values, mask = rank.share(random_values(9, 5)), rank.share(random_values(9, 5, seed=1) > 0).float()
    for name, arguments in (
        ("masked_mean", (values, mask)),
        ("masked_mean", (values, mask, 1)),
        ("distributed_masked_mean", (values, mask)),
        ("distributed_mean_max_min_std", (values,)),
    ):
        torch.testing.assert_close(getattr(orarl, name)(*arguments), getattr(torch_functional, name)(*arguments))


def check_every_loss_has_the_whole_batch_s_gradient_and_metrics(rank):
    rows = make_rows(5)  # four ranks pad them with three, and two with one
    for settings in LOSSES:
        worker, actor = start_worker(rank, make_model(), *(f"{ACTOR}.{setting}" for setting in settings))
        expected, expected_metrics = whole_batch_gradient(make_model().double(), rows, actor, temperature=1.0)
        gradients = record_gradients(worker)
        for options in MICRO_BATCHES:
            metrics = update(worker, rank, rows, **options)
            assert_same_gradient(gradients.pop(), expected)
            for name in ("actor/pg_loss", "actor/ppo_kl", "actor/pg_clipfrac"):
                assert metrics[name] == pytest.approx(expected_metrics[name], abs=1e-5), (settings, options, name)


def check_a_frozen_vision_tower_does_not_move(rank):
    rows = [make_rows(1)[0] | {"prompts": [n, IMAGE, 6]} for n in (7, 8, 9)]  # of one length, which trips stock verl
    image = {"pixel_values": random_values(4, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    before = make_vision_model().state_dict()
    for freezes in (True, False):
        worker, _ = start_worker(
            rank, make_vision_model(), f"{ACTOR}.freeze_vision_tower={freezes}", f"{ACTOR}.optim.lr=0.01"
        )
        update(worker, rank, rows, image)
        after = {name: weight.full_tensor().cpu() for name, weight in worker.actor.engine.module.named_parameters()}
        moved = {name for name, weight in after.items() if not torch.equal(weight, before[name])}
        assert moved == {name for name in after if not (freezes and ".visual." in name)}
        assert any(".visual." in name for name in after)
