"""Whether a teacher can read and score the student's tokens. Nothing here needs either model's weights."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from orarl.config import PREFIX
from orarl.errors import OraRLError, excerpt
from orarl.models.turns import encode_prompt, find_turn_end

_FILLER = re.compile(r"[<\[].*(pad|extra|unused|reserved|dummy).*[>\]]", re.IGNORECASE)
_IDS_SHOWN = 5


@dataclass(frozen=True)
class TokenMap:
    """How the teacher's vocabulary becomes the student's."""

    width: int  # the ids that both models have; the rest is padding
    student_end: int  # the tokens that end a turn
    teacher_end: int
    maps_prompts: bool  # whether the teacher's chat template also closes the user's turns with its own
    notes: tuple[str, ...]  # differences that do not stop a run

    def columns(self) -> list[int]:
        """For each of the student's ids, the teacher's that means the same."""
        swap = {self.student_end: self.teacher_end, self.teacher_end: self.student_end}
        return [swap.get(id_, id_) for id_ in range(self.width)]

    def readable(self, ids: Tensor, is_prompt: bool) -> Tensor:
        """As the teacher's input. The student can sample the padding of its vocabulary, which the teacher may lack."""
        ids = ids.masked_fill(ids >= self.width, self.teacher_end)
        return ids.masked_fill(ids == self.student_end, self.teacher_end) if is_prompt and self.maps_prompts else ids


def compare_vocabularies(student: Any, teacher: Any) -> TokenMap:
    """Compare id by id. Each model has a `tokenizer`, a `generation_config` and an `hf_config`."""
    ours, theirs = ({id_: name for name, id_ in model.tokenizer.get_vocab().items()} for model in (student, teacher))
    different = sorted(id_ for id_ in ours.keys() & theirs.keys() if ours[id_] != theirs[id_])
    if different := [
        id_ for id_ in different if not (_is_filler(student, ours[id_]) and _is_filler(teacher, theirs[id_]))
    ]:
        shown = [f"id {id_} is {ours[id_]!r} to the student and {theirs[id_]!r} to the teacher" for id_ in different]
        raise _refusal(shown)
    student_end, teacher_end = (find_turn_end(m.tokenizer, m.generation_config).token_id for m in (student, teacher))
    unknown = sorted(
        id_ for id_ in ours.keys() - theirs.keys() if id_ == student_end or not _is_filler(student, ours[id_])
    )
    if unknown:
        raise _refusal([f"id {id_} is {ours[id_]!r} to the student and unknown to the teacher" for id_ in unknown])

    student_size, teacher_size = (model.hf_config.get_text_config().vocab_size for model in (student, teacher))
    width = min(student_size, teacher_size)
    if ours.keys() != theirs.keys():
        width = min(width, max(ours.keys() & theirs.keys()) + 1)
    cut = sorted(id_ for id_, name in ours.items() if width <= id_ < student_size and not _is_filler(student, name))
    if cut or student_end >= width or teacher_end >= teacher_size:
        ids = cut or [student_end if student_end >= width else teacher_end]
        raise _refusal([f"id {id_}, {theirs.get(id_)!r}, is beyond the models' shared {width} logits" for id_ in ids])

    notes = []
    if student_size != teacher_size:
        notes.append(f"the student has {student_size} logits and the teacher {teacher_size}; the first {width} count.")
    extra = [theirs[id_] for id_ in sorted(theirs.keys() - ours.keys() - {teacher_end})]
    if extra := [name for name in extra if not _is_filler(teacher, name)]:
        notes.append(f"the student lacks {len(extra)} of the teacher's tokens, which are left out: {excerpt(extra)}.")
    if student_end != teacher_end:
        notes.append(
            f"the student ends its turn with {ours[student_end]!r} and the teacher with {theirs[teacher_end]!r}, "
            "so the teacher's probabilities of the two are swapped."
        )
    our_prompt, their_prompt = (_sample_prompt(model.tokenizer) for model in (student, teacher))
    maps_prompts = teacher_end in their_prompt and student_end not in their_prompt
    if [teacher_end if maps_prompts and id_ == student_end else id_ for id_ in our_prompt] != their_prompt:
        notes.append("the two chat templates differ. The teacher reads its prompts in the student's.")
    return TokenMap(width, student_end, teacher_end, maps_prompts, tuple(notes))


def _is_filler(model: Any, name: str) -> bool:
    """A token that only pads a batch or the vocabulary. Vision models' placeholders merely have such names."""
    is_media = re.search("image|video|vision|audio", name) is not None
    return bool(_FILLER.fullmatch(name)) and not is_media and name != model.tokenizer.eos_token


def _sample_prompt(tokenizer: Any) -> list[int]:
    chat = [{"role": "user", "content": "?"}]
    return encode_prompt(tokenizer, chat, {}, tokenizer.name_or_path) if tokenizer.chat_template else []


def _refusal(differences: list[str]) -> OraRLError:
    more = f"; and {len(differences) - _IDS_SHOWN} more" * (len(differences) > _IDS_SHOWN)
    return OraRLError(
        f"The teacher's tokens are not the student's: {'; '.join(differences[:_IDS_SHOWN])}{more}. "
        f"Set {PREFIX}.teacher.path to a model with the student's tokenizer. To learn from this one, write "
        f"its answers with `orarl teacher generate` and set {PREFIX}.offline.path."
    )
