"""verl's reductions, and our training worker on verl's real FSDP2 engine, on several ranks and without Ray."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from verl import DataProto
from verl.utils import tensordict_utils, torch_functional
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import reduce_metrics
from verl.workers.utils.padding import left_right_2_no_padding

import orarl
from orarl.integrations.verl_plugin.layout import Split, lay_out
from orarl.integrations.verl_plugin.overrides import adjust_config
from orarl.integrations.verl_plugin.worker import OraRLWorker
from tests.distributed.own_checks import random_values
from tests.tiny_model import IMAGE, make_model, make_vision_model, response_log_probs, save_tiny_model
from tests.verl_config import verl_config
from tests.whole_batch import assert_same_gradient, whole_batch_gradient

WIDTH = 12  # of the prompts and of the responses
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
MICRO_BATCHES = [
    {"micro_batch_size_per_gpu": 1},
    {"micro_batch_size_per_gpu": None},  # the rank's whole share
    {"use_dynamic_bsz": True, "max_token_len_per_gpu": 2 * WIDTH},
]


def start_worker(rank, model, *overrides):
    folder = rank.folder / type(model).__name__
    if rank.number == 0:
        save_tiny_model(folder, model)
    dist.barrier()
    actor = ["strategy=fsdp2", "ppo_micro_batch_size_per_gpu=1", "fsdp_config.use_torch_compile=false", *overrides]
    config = verl_config(
        *(f"actor_rollout_ref.actor.{override}" for override in actor),
        "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32",
        "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        f"actor_rollout_ref.model.path='{folder}'",
        "actor_rollout_ref.model.use_remove_padding=false",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
        f"data.max_response_length={WIDTH}",
    )
    adjust_config(config)
    worker = OraRLWorker(config.actor_rollout_ref, role="actor")
    worker.init_model()
    return worker, omega_conf_to_dataclass(config.actor_rollout_ref.actor)


def make_rows(count):
    """Ragged rows whose old log-probs are far enough from the model's for some ratios to be clipped."""
    random, model, rows = np.random.default_rng(0), make_model(), []
    for _ in range(count):
        prompt, response = (random.integers(4, 90, random.integers(1, WIDTH)).tolist() for _ in range(2))
        now = response_log_probs(model, prompt, response).detach().numpy()
        old, reference = (np.float32(now + random.normal(0, 0.3, len(now))).tolist() for _ in range(2))
        advantages, mask = [float(np.float32(random.normal()))] * len(now), [1] * len(now)
        row = {"prompts": prompt, "responses": response, "response_mask": mask, "advantages": advantages}
        rows.append(row | {"old_log_probs": old, "ref_log_prob": reference})
    return rows


def update(worker, rank, rows, media=None, **options):
    """One update on `rows`, laid out as the trainers do. Returns its metrics."""
    lengths = np.array([len(row["prompts"] + row["responses"]) for row in rows])
    layout = lay_out([np.arange(len(rows))], lengths, Split(rank.count), balance=True)
    numbers, is_padding = (np.split(column, rank.count)[rank.number] for column in (layout.rows, layout.is_padding))
    columns = {
        name: torch.tensor([rows[n][name] + [0] * (WIDTH - len(rows[n][name])) for n in numbers]) for name in rows[0]
    }
    columns["prompts"] = torch.tensor([[0] * (WIDTH - len(rows[n]["prompts"])) + rows[n]["prompts"] for n in numbers])
    columns["response_mask"][is_padding] = 0
    tokens = torch.cat([columns["prompts"], columns["responses"]], dim=1)
    mask = (tokens != 0).long()
    positions, others = (mask.cumsum(1) - 1).clamp(min=0), {}
    if media:
        positions, others = positions[:, None].repeat(1, 4, 1), {"multi_modal_inputs": np.array([media] * len(mask))}
    columns |= {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
    data = left_right_2_no_padding(DataProto.from_dict(columns, others).to_tensordict())
    options = {name: value or len(numbers) for name, value in options.items()}
    tensordict_utils.assign_non_tensor(data, mini_batch_size=layout.update_size, temperature=1.0, **options)
    return reduce_metrics(tensordict_utils.get(worker.update_actor(data), "metrics"))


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
        worker, actor = start_worker(rank, make_model(), *settings)
        expected, expected_metrics = whole_batch_gradient(make_model().double(), rows, actor, temperature=1.0)
        engine, gradients = worker.actor.engine, []

        def record_in_place_of_the_step(engine=engine, gradients=gradients):
            gradients.append(torch.cat([weight.grad.full_tensor().flatten() for weight in engine.module.parameters()]))
            return 0.0

        engine.optimizer_step = record_in_place_of_the_step
        for options in MICRO_BATCHES:
            metrics = update(worker, rank, rows, **options)
            assert_same_gradient(gradients.pop().cpu(), expected)
            for name in ("actor/pg_loss", "actor/ppo_kl", "actor/pg_clipfrac"):
                assert metrics[name] == pytest.approx(expected_metrics[name], abs=1e-5), (settings, options, name)


def check_a_frozen_vision_tower_does_not_move(rank):
    rows = [make_rows(1)[0] | {"prompts": [n, IMAGE, 6]} for n in (7, 8, 9)]  # of one length, which trips stock verl
    image = {"pixel_values": random_values(4, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    before = make_vision_model().state_dict()
    for freezes in (True, False):
        worker, _ = start_worker(rank, make_vision_model(), f"freeze_vision_tower={freezes}", "optim.lr=0.01")
        update(worker, rank, rows, image)
        after = {name: weight.full_tensor().cpu() for name, weight in worker.actor.engine.module.named_parameters()}
        moved = {name for name, weight in after.items() if not torch.equal(weight, before[name])}
        assert moved == {name for name in after if not (freezes and ".visual." in name)}
        assert any(".visual." in name for name in after)
