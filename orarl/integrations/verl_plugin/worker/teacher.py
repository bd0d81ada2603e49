"""The teacher under verl: an FSDP2 engine of its own, on the actor's ranks."""

import functools
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from torch import Tensor
from transformers import AutoModelForCausalLM
from verl.utils.fsdp_utils import get_init_weight_context_manager
from verl.utils.model import get_hf_auto_model_class
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import FSDPEngineConfig, HFModelConfig
from verl.workers.engine import EngineRegistry

from orarl.config import PREFIX, SpeedSettings
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.fsdp_passes import FsdpPasses, Layout, Stock
from orarl.integrations.verl_plugin.worker.repairs import patch_one_model
from orarl.integrations.verl_plugin.worker.token_rows import (
    ROW,
    find_device,
    make_batch,
    make_trial_batch,
    response_lengths,
)
from orarl.models.loading import load_whole
from orarl.models.passes.architectures import ATTENTION_ONLY_TEXT_TYPES, why_not_shared
from orarl.models.passes.packing import TokenRow
from orarl.models.turns import options_of_model
from orarl.teachers.compatibility import match_tokens
from orarl.teachers.scoring import Reading, Teacher
from orarl.training.self_check import Verdict, check_paths

_TAKEN_FROM_THE_ACTOR = (
    "use_dynamic_bsz",
    "infer_max_token_len_per_gpu",
    "infer_micro_batch_size_per_gpu",
    "mixed_precision",
    "fsdp_size",
)


def read_teacher_config(path: str, student: DictConfig) -> HFModelConfig:
    """Read the teacher's tokenizer and configs, with the student's settings for attention and for remote code."""
    overrides: Any = OmegaConf.to_container(student.override_config, resolve=True)
    if path != student.path:  # a model that teaches itself keeps all overrides
        overrides = {key: value for key, value in overrides.items() if key == "attn_implementation"}
    try:
        config = HFModelConfig(
            path=path, use_shm=student.use_shm, trust_remote_code=student.trust_remote_code, override_config=overrides
        )
    except Exception as error:  # verl, transformers and the hub each raise their own kinds
        raise OraRLError(f"Cannot read a model and its tokenizer from {PREFIX}.teacher.path={path}: {error}") from error
    if not _auto_class(config).__name__.endswith(("CausalLM", "ImageTextToText", "Vision2Seq")):
        raise OraRLError(f"{PREFIX}.teacher.path={path} is a {config.architectures[0]}, not a causal language model.")
    return config


class _TeacherPasses(FsdpPasses):
    """Its batches get a `Reading` in the place of a loss function."""

    trains_too = False

    def __init__(self, engine: Any, shares: bool, offload: bool) -> None:
        super().__init__(engine, SpeedSettings().only(*["shared_prompt"] * shares))
        self._offload = offload

    def _build(self, stock: Stock) -> Any:
        return super()._build(functools.partial(_load_frozen, self._engine))

    def _shard(self, stock: Stock, model: Any) -> Any:
        with patches.TEACHER_OFFLOAD.during(self._engine.engine_config, forward_only=self._offload):
            return stock(model)

    def _run_step(self, stock: Stock, micro_batch: TensorDict, loss_function: Reading, forward_only: bool) -> Any:
        def read(output: Any, output_args: Layout, micro_batch: TensorDict, **_: Any) -> dict[str, Tensor]:
            hidden = loss_function.take_states(output.logits).flatten(end_dim=-2)[output_args.places]
            loss_function.read_responses(
                micro_batch[ROW].tolist(), hidden.split(response_lengths(micro_batch).tolist())
            )
            return {}

        inputs = functools.partial(self._make_inputs, self._engine.prepare_model_inputs)
        with patches.PASSES.during(self._engine, prepare_model_inputs=inputs, prepare_model_outputs=read):
            return stock(micro_batch, loss_function=None, forward_only=True)


class EngineTeacher(Teacher):
    def __init__(self, config: HFModelConfig, actor: Any, temperature: float, offload: bool, shares: bool) -> None:
        """`actor` is the student's engine, whose precision, sharding and log-prob micro-batches the teacher takes."""
        settings = FSDPEngineConfig(
            strategy="fsdp2",
            forward_only=True,
            model_dtype=(actor.engine_config.mixed_precision or {}).get("param_dtype", "bf16"),
            use_torch_compile=False,
            use_remove_padding=_packs_rows(config, actor.model_config),
            **{name: getattr(actor.engine_config, name) for name in _TAKEN_FROM_THE_ACTOR},
        )
        self.engine: Any
        self.engine = engine = EngineRegistry.new(
            model_type="language_model",
            backend="fsdp2",
            model_config=config,
            engine_config=settings,
            optimizer_config=None,
            checkpoint_config=None,
        )
        patches.PASSES.set(engine, use_remove_padding=settings.use_remove_padding)
        self._passes: Any = _TeacherPasses(engine, shares and why_not_shared(config.hf_config) is None, offload)
        engine._build_model_optimizer()
        super().__init__(
            config.hf_config,
            *match_tokens(actor.model_config, config, options_of_model(actor.model_config, {})),
            temperature,
        )

    def check_sharing(self, rows: Sequence[TokenRow]) -> Verdict | None:
        """Run the self-check on the teacher's one fast path, if that is on. All ranks call this, with the same rows."""
        if self._passes is None or not self._passes.speed.shared_prompt:
            return None
        head = self.gather_head()
        if self.translator is not None:
            rows = [self.translator.translate(row, None).row for row in rows]

        def run(speed: SpeedSettings) -> list[Tensor]:
            self._passes.speed, reading = speed, self._begin_reading(rows, head, keeps_hidden=False)
            self._run_batch(
                make_trial_batch(list(map(self._readable, rows)), self.engine, speed.shared_prompt), reading
            )
            return [reading.outputs[number].log_probs for number in range(len(rows))]

        verdict = check_paths("teacher", run, self._passes.speed, self.engine._autocast_dtype, find_device())
        self._passes.speed = verdict.speed
        return verdict

    def free(self) -> None:
        self.engine = self._passes = None

    def _gather_last_layer(self, columns: list[int]) -> list[Tensor]:
        shards = self.engine.module.get_output_embeddings().parameters()
        return [shard.to(find_device()).full_tensor()[columns] for shard in shards]

    def _run(self, rows: Sequence[TokenRow], spare: Sequence[TokenRow], reading: Reading) -> None:
        self._run_batch(make_batch(rows, self.engine, trains=False, spare=spare), reading)

    def _run_batch(self, batch: TensorDict, reading: Reading) -> None:
        last_layer = self.engine.module.get_output_embeddings()
        with self.engine.eval_mode(), patches.TEACHER_HIDDEN_STATES.before_forward(last_layer, reading.keep_states):
            self.engine.forward_backward_batch(batch, reading, forward_only=True)
        self.engine.module.reshard()


def _packs_rows(teacher: HFModelConfig, student: HFModelConfig) -> bool:
    """Return whether to pack the teacher's rows: only if the student's are, and if packing keeps them apart."""
    return bool(
        student.use_remove_padding
        and teacher.hf_config.model_type in (*ATTENTION_ONLY_TEXT_TYPES, student.hf_config.model_type)
    )


def _load_frozen(engine: Any) -> Any:
    """Load the weights. The engine's own loader would also round the rotary frequencies to their precision."""
    config, dtype = engine.model_config, PrecisionType.to_dtype(engine.engine_config.model_dtype)
    on_first_rank_only = not config.hf_config.tie_word_embeddings
    with get_init_weight_context_manager(use_meta_tensor=on_first_rank_only, mesh=engine.device_mesh)():
        model = load_whole(
            _auto_class(config),
            config.local_path,
            dtype=dtype,
            config=config.hf_config,
            trust_remote_code=config.trust_remote_code,
        )
    for weight in model.requires_grad_(False).parameters():
        weight.data = weight.data.to(dtype)  # FSDP wants one precision
    if hasattr(model.config.get_text_config(), "num_key_value_heads"):  # verl's patches fail on other models
        patch_one_model(model, use_remove_padding=engine.use_remove_padding)
    return model


def _auto_class(config: HFModelConfig) -> Any:
    """Return the class that loads the model. verl knows causal models by their usual suffix, which GPT-2 predates."""
    is_old_name = config.architectures[0].endswith("LMHeadModel")
    return AutoModelForCausalLM if is_old_name else get_hf_auto_model_class(config.hf_config)
