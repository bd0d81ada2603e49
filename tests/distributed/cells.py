"""One choice of verl's settings and ours, run through the real worker as a trainer would run it."""

import copy
from dataclasses import dataclass

import numpy as np
import peft
import torch
import torch.distributed as dist

from orarl.config import read_settings
from orarl.integrations.verl_plugin.worker.token_rows import SkippedPass
from orarl.training.demonstration_stream import EncodedDemonstration
from tests.architectures import make_architecture, make_mixed_groups
from tests.distributed import cell_reference as weights
from tests.distributed.cell_reference import GROWTH, TEMPERATURE, expected_gradient, relative_error
from tests.distributed.working import ACTOR, FAST, PLAIN, log_prob_pass, save, self_check, start_worker, update
from tests.e2e.probes.gathering import gather_gradients

MODEL, REFERENCE = "actor_rollout_ref.model", "actor_rollout_ref.ref"
ADAPTED = {"layers": ["q_proj", "v_proj", "o_proj", "out_proj"], "head": ["q_proj", "lm_head"]}
MICRO_BATCHES = {
    "one": {"micro_batch_size_per_gpu": 1},
    "whole": {"micro_batch_size_per_gpu": None},
    "dynamic": {"use_dynamic_bsz": True, "max_token_len_per_gpu": 90},
}


@dataclass(frozen=True)
class Cell:
    engine: str = "fsdp"
    precision: str = "fp32"
    packed: bool = True
    lora: str = "none"
    kl: bool = False
    teacher: str = "none"  # "opd" has dropout, and so takes no shared prompt; "anchored" serves every term
    demonstrations: bool = False
    family: str = "llama"
    fused: bool = False
    sequence_ranks: int = 1
    ranks: int = 2
    tied: bool = False
    memory: str = "checkpointing"  # or "none", "offload" of activations, or "whole_weights" between the passes
    micro_batch: str = "one"
    self_check: bool = False

    @property
    def overrides(self):
        values = {
            f"{MODEL}.override_config.attn_implementation": "flash_attention_2",
            f"{MODEL}.use_remove_padding": self.packed,
            f"{MODEL}.use_fused_kernels": self.fused,
            f"{MODEL}.enable_gradient_checkpointing": self.memory != "none",
            f"{MODEL}.enable_activation_offload": self.memory == "offload",
            f"{ACTOR}.strategy": self.engine,
            f"{ACTOR}.use_kl_loss": self.kl,
            f"{ACTOR}.kl_loss_type": "mse",
            f"{ACTOR}.kl_loss_coef": weights.KL,
            f"{ACTOR}.ulysses_sequence_parallel_size": self.sequence_ranks,
            f"{REFERENCE}.log_prob_micro_batch_size_per_gpu": 1,
            "actor_rollout_ref.rollout.temperature": TEMPERATURE,
        }
        for engine in (f"{ACTOR}.fsdp_config", f"{REFERENCE}.fsdp_config"):
            values[f"{engine}.mixed_precision.param_dtype"] = self.precision
            values[f"{engine}.reshard_after_forward"] = self.memory != "whole_weights"
            values[f"{engine}.use_torch_compile"] = False
        return [f"{key}={value}" for key, value in values.items()]


def flatten_as_the_triton_kernels_do(module, inputs, output):
    if getattr(output, "log_probs", None) is not None:
        output.log_probs, output.entropy = output.log_probs.flatten(), output.entropy.flatten()


class Trial:
    def __init__(self, rank, cell):
        self.rank, self.cell, self.overrides = rank, cell, cell.overrides
        # Rounding would change which experts a token gets, so in bfloat16 it gets all four.
        has_experts = cell.family.endswith(("moe", "next", "oss"))
        changes = {"num_experts_per_tok": 4} if has_experts and cell.precision == "bf16" else {}
        self.base = self.model = make_architecture(cell.family, cell.tied, **changes)
        self.rows, self.teacher, terms = make_mixed_groups(self.base), None, {}
        self.demonstrations = make_mixed_groups(make_architecture("llama"))[1:4] * cell.demonstrations
        if cell.lora != "none":
            self._add_adapter()
        if cell.demonstrations:
            terms["offline"] = {"path": "-", "weight": weights.OFFLINE}
        if cell.teacher != "none":
            self.teacher = make_architecture(
                cell.family, cell.tied, seed=1, attention_dropout=0.1 * (cell.teacher == "opd"), **changes
            )
            terms |= {"teacher": {"path": save(rank, "teacher", self.teacher)}, "opd": {"weight": weights.OPD}}
        if cell.teacher == "anchored":
            terms["anchor"] = {"weight": weights.ANCHOR}
            if cell.demonstrations:
                terms["offline"]["preferred_weight"] = weights.PREFERRED
        self.objective = read_settings(terms).objective

    def _add_adapter(self):
        """With both of its factors random, since one of 0 would leave the other without a gradient."""
        torch.manual_seed(0)
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", r=2, lora_alpha=1, target_modules=ADAPTED[self.cell.lora], init_lora_weights=False
        )
        self.model, folder = peft.get_peft_model(copy.deepcopy(self.base), settings), self.rank.folder / "adapter"
        if self.rank.number == 0:
            self.model.save_pretrained(folder, save_embedding_layers=False)
        dist.barrier()
        self.overrides += [f"{MODEL}.lora_rank=2", f"{MODEL}.lora_adapter_path='{folder}'"]

    def errors(self, speed, steps):
        """Of the gradient in each step. The weights stay, so a later step shows what an earlier one left behind."""
        cell, found = self.cell, []
        role = "actor_rollout_ref" if cell.kl and cell.lora == "none" else "actor"
        worker, _ = start_worker(
            self.rank, self.base, *self.overrides, objective=self.objective, speed=speed, role=role
        )
        module = worker.actor.engine.module
        with torch.no_grad():
            if (
                cell.lora != "none" and cell.engine == "fsdp2"
            ):  # the first sync with vLLM moves these to the CPU and back
                module.get_base_model()._apply(torch.Tensor.clone)
            if cell.fused and cell.packed:
                module.register_forward_hook(flatten_as_the_triton_kernels_do)
            for weight in module.parameters():
                weight.mul_(GROWTH if weight.requires_grad else 1)
        worker.actor.runner.optimizer_step = lambda: found.append(gather_gradients(module)) or 0.0
        if cell.self_check and speed.paths:
            verdicts = self_check(worker, self.rows)
            assert not any(verdict.faults for verdict in verdicts), verdicts
        assert worker.actor.passes.speed.skip_old_pass == speed.skip_old_pass
        for _ in range(steps):
            self._step(worker, skips_old_pass=speed.skip_old_pass)
        options = {"has_kl": cell.kl, "is_anchored": cell.teacher == "anchored"}
        expected = expected_gradient(self.model, self.teacher, self.rows, self.demonstrations, **options)
        return [relative_error(gradient, expected) for gradient in found]

    def _step(self, worker, skips_old_pass):
        sizes, columns = MICRO_BATCHES[self.cell.micro_batch], {}
        if not skips_old_pass:
            columns["old_log_probs"] = log_prob_pass(worker, self.rank, self.rows, TEMPERATURE, **sizes)
        if self.cell.kl:
            columns["ref_log_prob"] = log_prob_pass(
                worker, self.rank, self.rows, TEMPERATURE, of_reference=True, **sizes
            )
        rows = [row | {name: column[n] for name, column in columns.items()} for n, row in enumerate(self.rows)]
        examples = [
            EncodedDemonstration("", np.array(row["prompts"]), np.array(row["responses"]), None)
            for row in self.demonstrations
        ]
        skipped = SkippedPass(None) if skips_old_pass else None
        update(worker, self.rank, rows, None, self.objective, examples, TEMPERATURE, skipped, **sizes)


def assert_cell(rank, cell):
    trial = Trial(rank, cell)
    errors, limit = trial.errors(FAST, steps=2), 1e-5
    if cell.precision == "bf16":
        [plain] = trial.errors(PLAIN, steps=1)
        # This bound is wide. The float32 cells are the sharp ones.
        assert plain < 0.2, f"The plain path's own gradient is off by {plain:.1e} in {cell}."
        limit = 1.5 * plain
    if rank.number == 0:
        print(f"{cell}: {max(errors):.1e} of at most {limit:.1e}")
    assert len(errors) == 2
    assert max(errors) <= limit, f"The gradient is off by {errors}, over {limit:.1e}, in {cell}."
