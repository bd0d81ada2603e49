"""Starts our worker on verl's real FSDP engines, without Ray, and hands it rows as the trainers do."""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from verl import DataProto
from verl.utils import seqlen_balancing, tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import reduce_metrics
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

from orarl.config import Objective, Settings, SpeedSettings
from orarl.integrations.verl_plugin.startup.overrides import adjust_config, adjust_for_model, adjust_for_objective
from orarl.integrations.verl_plugin.startup.run_setup import choose_fast_paths
from orarl.integrations.verl_plugin.worker.ray_worker import OraRLWorker
from orarl.integrations.verl_plugin.worker.token_rows import SKIPPED_PASS
from orarl.models.passes.packing import TokenRow
from orarl.teachers.teacher_prompt import TeacherPrompt
from orarl.training.instructions import INSTRUCTIONS, Instructions
from orarl.training.placement import SharedRows, Split, place_rows
from orarl.training.rows import PADDING, RowKind, RowNote
from orarl.training.self_check import choose_rows
from tests.e2e.probes.gathering import gather_gradients
from tests.tiny_model import make_model, response_log_probs, save_tiny_model
from tests.verl_config import verl_config

ACTOR = "actor_rollout_ref.actor"
WIDTH = 12  # of the prompts and of the responses
NO_TERMS, FAST, PLAIN = Objective(), SpeedSettings(), SpeedSettings(False, False, False)
BASE = verl_config(
    f"{ACTOR}.strategy=fsdp2",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=1",
    f"{ACTOR}.fsdp_config.use_torch_compile=false",
    f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32",
    "+actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype=fp32",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    "actor_rollout_ref.model.use_remove_padding=false",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2",
    f"data.max_response_length={WIDTH}",
    f"data.train_batch_size=${{{ACTOR}.ppo_mini_batch_size}}",  # one update, which may skip the old pass
)
MICRO_BATCHES = [
    {"micro_batch_size_per_gpu": 1},
    {"micro_batch_size_per_gpu": None},  # the rank's whole share
    {"use_dynamic_bsz": True, "max_token_len_per_gpu": 2 * WIDTH},
]


def save(rank, name, model, tokenizer=None):
    dist.barrier()
    if rank.number == 0:
        save_tiny_model(rank.folder / name, model, tokenizer)
    dist.barrier()
    return str(rank.folder / name)


def start_worker(rank, model, *overrides, objective=NO_TERMS, kind=OraRLWorker, speed=FAST, role="actor"):
    path = f"actor_rollout_ref.model.path='{save(rank, type(model).__name__, model)}'"
    config = OmegaConf.merge(BASE, OmegaConf.from_dotlist([path, *overrides]))
    adjust_config(config)
    adjust_for_objective(config, Settings(objective=objective))
    adjust_for_model(config, model.config)
    choose_fast_paths(config, Settings(objective=objective, speed=speed), model.config, None)
    worker = kind(config.actor_rollout_ref, role=role)
    worker.role, worker._is_rollout = role.replace("_rollout", ""), False  # there is no sampler to send weights to
    worker.init_model()
    return worker, omega_conf_to_dataclass(config.actor_rollout_ref.actor)


def whole(worker):
    """The actor's trained weights under FSDP2, as one vector."""
    weights = worker.actor.engine.module.parameters()
    return torch.cat([weight.full_tensor().flatten() for weight in weights if weight.requires_grad]).detach().cpu()


def record_gradients(worker, steps=False):
    """In place of the optimiser's steps, so that the weights stay, or else before them."""
    gradients, owner = [], worker.actor.runner if isinstance(worker, OraRLWorker) else worker.actor.engine

    def record(step=owner.optimizer_step):
        gradients.append(torch.cat([part.flatten() for part in gather_gradients(worker.actor.engine.module).values()]))
        return step() if steps else 0.0

    owner.optimizer_step = record
    return gradients


def make_rows(count, temperature=1.0):
    """Ragged rows whose old log-probs are far enough from the model's for some ratios to be clipped."""
    random, model, rows = np.random.default_rng(0), make_model(), []
    for _ in range(count):
        prompt, response = (random.integers(4, 90, random.integers(1, WIDTH)).tolist() for _ in range(2))
        now = response_log_probs(model, prompt, response, temperature).detach().numpy()
        old, reference = (np.float32(now + random.normal(0, 0.3, len(now))).tolist() for _ in range(2))
        advantages, mask = [float(np.float32(random.normal()))] * len(now), [1] * len(now)
        row = {"prompts": prompt, "responses": response, "response_mask": mask, "advantages": advantages}
        rows.append(row | {"old_log_probs": old, "ref_log_prob": reference})
    return rows


def hand_out(rank, rows, media, shares):
    """Return this rank's rows, padded as RayPPOTrainer pads them, and their placement."""
    prompt_lengths = np.array([len(row["prompts"]) for row in rows])
    lengths, prompts = prompt_lengths + [len(row["responses"]) for row in rows], [row["prompts"] for row in rows]
    shared = SharedRows(np.array([row.get("group", prompts.index(row["prompts"])) for row in rows]), prompt_lengths)
    placement = place_rows(
        seqlen_balancing, [np.arange(len(rows))], lengths, Split(rank.count), True, shared if shares else None
    )
    numbers, is_padding = (
        np.split(column, rank.count)[rank.number] for column in (placement.rows, placement.is_padding)
    )
    own, width = [rows[n] for n in numbers], max(WIDTH, *prompt_lengths, *lengths - prompt_lengths)
    columns = {
        name: torch.tensor([row[name] + [0] * (width - len(row[name])) for row in own])
        for name in rows[0]
        if name not in ("is_oracle", "teacher_prompt", "group", "media", "positions")
    }
    columns["prompts"] = torch.tensor([[0] * (width - len(row["prompts"])) + row["prompts"] for row in own])
    columns["response_mask"][is_padding] = 0
    tokens = torch.cat([columns["prompts"], columns["responses"]], dim=1)
    mask = (tokens != 0).long()
    positions, others = (mask.cumsum(1) - 1).clamp(min=0), {}
    if media or "media" in rows[0]:
        positions = positions[:, None].repeat(1, 4, 1)
        others = {"multi_modal_inputs": np.array([row.get("media", media) for row in own])}
        for place, row in enumerate(own):
            if "positions" in row:
                positions[place, 1:, mask[place] == 1] = row["positions"]
    columns |= {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
    return left_right_2_no_padding(DataProto.from_dict(columns, others).to_tensordict()), placement


def hand_to(worker, rank, rows, media, options, model=None):
    """Ranks that share their sequences get the same rows. A size of None in `options` is the rank's whole share."""
    model = model or worker.actor
    engine, passes = model.engine, getattr(model, "passes", None)
    rank = replace(rank, number=engine.get_data_parallel_rank(), count=engine.get_data_parallel_size())
    data, placement = hand_out(rank, rows, media, shares=passes is not None and passes.speed.shared_prompt)
    options = {name: len(data) if value is None else value for name, value in options.items()}
    tensordict_utils.assign_non_tensor(data, **options)
    return data, placement, np.split(placement.rows, rank.count)[rank.number]


def log_prob_pass(worker, rank, rows, temperature, of_reference=False, **options):
    """Each row's log-probs, on every rank. Under LoRA the reference is the actor without its adapter."""
    model = worker.ref if of_reference and worker.ref else worker.actor
    options |= {"temperature": temperature, "compute_loss": False, "calculate_entropy": not of_reference}
    options["no_lora_adapter"] = of_reference and model is worker.actor
    data, _, numbers = hand_to(worker, rank, rows, None, options, model)
    output, shares = model.infer_batch(data), [None] * rank.count
    own = {} if output is None else dict(zip(numbers, no_padding_2_padding(output["log_probs"], data), strict=True))
    dist.all_gather_object(shares, {number: values.tolist() for number, values in own.items()})
    found = {number: values for share in shares for number, values in share.items()}
    return [found[number][: len(row["responses"])] for number, row in enumerate(rows)]


def self_check(worker, rows):
    """On the group of the first row. Returns the verdicts."""
    group = []
    for row in (row for row in rows if row["group"] == rows[0]["group"]):
        positions = row.get("positions")
        positions = None if positions is None else torch.cat([torch.arange(positions.shape[1])[None], positions])
        group.append(
            TokenRow(torch.tensor(row["prompts"]), torch.tensor(row["responses"]), positions, row.get("media"))
        )
    return worker.check_fast_paths(choose_rows(group))


def update(
    worker, rank, rows, media=None, objective=NO_TERMS, examples=(), temperature=1.0, skipped_pass=None, **options
):
    """One update on `rows`, which may also hold `is_oracle` and `teacher_prompt`. Returns its metrics."""
    data, placement, _ = hand_to(worker, rank, rows, media, options)
    size = options.get("mini_batch_size", placement.update_size)
    kinds = [RowKind.ORACLE if row.get("is_oracle") else RowKind.SAMPLED for row in rows]
    hints = [TeacherPrompt(row["teacher_prompt"]) if "teacher_prompt" in row else None for row in rows]
    notes = [RowNote(f"row {n}", kinds[n], hints[n]) for n in range(len(rows))]
    notes = [PADDING if pads else notes[n] for n, pads in zip(placement.rows, placement.is_padding, strict=True)]
    examples = [replace(example, weight=example.weight or objective.offline.weight) for example in examples]
    options = {INSTRUCTIONS: Instructions(1, objective, notes, 1, examples, str(rank.folder))}
    if skipped_pass is not None:
        options[SKIPPED_PASS] = skipped_pass
    options["global_batch_size"] = len(rows)
    tensordict_utils.assign_non_tensor(data, mini_batch_size=size, temperature=temperature, **options)
    output = worker.update_actor(data)
    return {} if output is None else reduce_metrics(tensordict_utils.get(output, "metrics"))
