"""The teacher, from the trainer's side: its batches out of the student's, and its scores back."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig
from verl.protocol import DataProto
from verl.utils.tokenizer import get_processor, get_tokenizer

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.losses.anchor import LOG_FLOOR, floored
from orarl.models.turns import read_generation_config
from orarl.teachers.compatibility import CheckedTeacher


@dataclass(frozen=True)
class TeacherOrder:
    """For the workers."""

    path: str
    temperature: float
    offload: bool
    columns: list[int]  # for each of the student's ids, the teacher's


def describe_model(path: str, runs_code: bool, tokenizer: Any, processor: Any) -> Any:
    """In the shape of verl's config of a model, which the shared checks read."""
    config = AutoConfig.from_pretrained(path, trust_remote_code=runs_code)
    generation = read_generation_config(path) or GenerationConfig.from_model_config(config)
    return SimpleNamespace(tokenizer=tokenizer, processor=processor, hf_config=config, generation_config=generation)


def describe_teacher(path: str, runs_code: bool) -> Any:
    try:
        readers = (read(path, trust_remote_code=runs_code) for read in (get_tokenizer, get_processor))
        return describe_model(path, runs_code, *readers)
    except Exception as error:  # transformers and the hub each have their own
        raise OraRLError(f"Cannot read a model and its tokenizer from {PREFIX}.teacher.path={path}: {error}") from error


def score_with_teacher(
    workers: Any, teacher: CheckedTeacher, rows: DataProto, prompts: Sequence[list[int] | None]
) -> torch.Tensor:
    """(rows, response tokens). `prompts` has the teacher's own prompt for each row that has one."""
    columns, tokens = rows.batch, teacher.tokens
    responses, width = columns["responses"], columns["responses"].shape[1]
    prompt, mask, positions = columns["input_ids"][:, :-width], columns["attention_mask"], columns["position_ids"]
    has_vision = hasattr(teacher.config, "vision_config")
    rope = getattr(teacher.config.get_text_config(), "rope_scaling", None) or {}
    if any(prompts):  # text only
        own = [
            ids or row[kept.bool()].tolist() for ids, row, kept in zip(prompts, prompt, mask[:, :-width], strict=True)
        ]
        longest = max(map(len, own))
        prompt = torch.tensor([[tokens.teacher_end] * (longest - len(ids)) + ids for ids in own])
        starts = torch.tensor([longest - len(ids) for ids in own])[:, None]
        mask = torch.cat([(torch.arange(longest) >= starts).to(mask), mask[:, -width:]], 1)
        positions = (torch.arange(longest + width) - starts).clamp(min=0)
    if positions.ndim == 3 and not has_vision:
        positions = positions[:, 0]  # EasyR1's axes are text, time, height and width
    elif positions.ndim == 2 and "mrope_section" in rope:
        positions = positions[:, None].repeat(1, 4, 1)

    is_beyond = responses >= tokens.width
    labels = torch.tensor(tokens.columns())[responses.masked_fill(is_beyond, tokens.student_end)]
    tensors = {"input_ids": torch.cat([tokens.readable(prompt, True), labels], 1), "responses": labels}
    tensors |= {"attention_mask": mask, "position_ids": positions}
    batch = DataProto.from_dict(tensors, rows.non_tensor_batch if has_vision else {}, dict(rows.meta_info))
    log_probs = workers.compute_teacher_log_probs(batch).batch["ref_log_probs"]
    return floored(log_probs.float()).masked_fill(is_beyond, LOG_FLOOR)
