"""Checks that a teacher can read and score the student's tokens. Nothing here needs either model's weights."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from orarl.errors import OraRLError, excerpt
from orarl.models.turns import encode_prompt, find_turn_end

_FILLER = re.compile(r"[<\[].*(pad|extra|unused|reserved|dummy).*[>\]]", re.IGNORECASE)
_PLACEHOLDER = re.compile("image|video|vision|audio")  # <|image_pad|> stands for media, despite its name
_IDS_SHOWN = 5


class OtherTokens(OraRLError):
    """The teacher's tokens are not the student's, so it can judge only their text."""


@dataclass(frozen=True)
class TokenMap:
    """How the teacher's vocabulary becomes the student's."""

    width: int  # how many ids both models have; any further ids only pad a vocabulary
    student_end: int  # the token that ends a turn of each model
    teacher_end: int
    maps_prompts: bool  # whether the teacher's chat template also closes the user's turns with `teacher_end`
    notes: tuple[str, ...]  # differences that do not stop a run

    @classmethod
    def of_its_own(cls, teacher_config: Any) -> "TokenMap":
        """Return the map of a teacher that reads its own tokens, which changes nothing."""
        return cls(teacher_config.get_text_config().vocab_size, 0, 0, maps_prompts=False, notes=())

    def columns(self) -> list[int]:
        """Return, for each of the student's ids, the teacher's id with the same meaning.

        With a width of 4, a student that ends its turns with 1 and a teacher that ends with 3, this is [0, 3, 2, 1].
        """
        swap = {self.student_end: self.teacher_end, self.teacher_end: self.student_end}
        return [swap.get(id_, id_) for id_ in range(self.width)]

    def readable(self, ids: Tensor, is_prompt: bool) -> Tensor:
        """Return the ids as the teacher's input. The student can sample padding ids, which the teacher may lack."""
        ids = ids.masked_fill(ids >= self.width, self.teacher_end)
        return ids.masked_fill(ids == self.student_end, self.teacher_end) if is_prompt and self.maps_prompts else ids


def compare_vocabularies(student: Any, teacher: Any) -> TokenMap:
    """Raise if an id means different tokens. Each model has a `tokenizer`, a `generation_config` and an `hf_config`."""
    ours, theirs = ({id_: name for name, id_ in model.tokenizer.get_vocab().items()} for model in (student, teacher))
    student_end, teacher_end = (find_turn_end(m.tokenizer, m.generation_config).token_id for m in (student, teacher))
    student_size, teacher_size = (model.hf_config.get_text_config().vocab_size for model in (student, teacher))
    our_ids, their_ids = _without_fillers(student, ours), _without_fillers(teacher, theirs)
    shared = ours.keys() & theirs.keys()

    different = sorted(id_ for id_ in shared & (our_ids | their_ids) if ours[id_] != theirs[id_])
    _refuse([f"id {id_} is {ours[id_]!r} to the student and {theirs[id_]!r} to the teacher" for id_ in different])
    unknown = sorted((our_ids | {student_end}) & (ours.keys() - shared))
    _refuse([f"id {id_} is {ours[id_]!r} to the student and unknown to the teacher" for id_ in unknown])

    width = min(student_size, teacher_size)
    if ours.keys() != theirs.keys():
        width = min(width, max(shared) + 1)
    beyond = {id_ for id_ in our_ids if width <= id_ < student_size}
    if student_end >= width:
        beyond.add(student_end)
    if teacher_end >= teacher_size:
        beyond.add(teacher_end)
    _refuse([f"id {id_}, {theirs.get(id_)!r}, is beyond the models' shared {width} logits" for id_ in sorted(beyond)])

    notes = []
    if student_size != teacher_size:
        notes.append(f"the student has {student_size} logits and the teacher {teacher_size}; the first {width} count.")
    extra = [theirs[id_] for id_ in sorted(their_ids - shared - {teacher_end})]
    if extra:
        notes.append(f"the student lacks {len(extra)} of the teacher's tokens, which are left out: {excerpt(extra)}.")
    if student_end != teacher_end:
        notes.append(
            f"the student ends its turn with {ours[student_end]!r} and the teacher with {theirs[teacher_end]!r}, "
            "so the teacher's probabilities of the two are swapped."
        )
    our_prompt, their_prompt = _sample_prompt(student.tokenizer), _sample_prompt(teacher.tokenizer)
    maps_prompts = teacher_end in their_prompt and student_end not in their_prompt
    if [teacher_end if maps_prompts and id_ == student_end else id_ for id_ in our_prompt] != their_prompt:
        notes.append("the two chat templates differ. The teacher reads its prompts in the student's.")
    return TokenMap(width, student_end, teacher_end, maps_prompts, tuple(notes))


def _without_fillers(model: Any, tokens: dict[int, str]) -> set[int]:
    """Return the ids of all tokens but those that only pad a batch or the vocabulary."""
    fillers = {id_ for id_, name in tokens.items() if _FILLER.fullmatch(name) and not _PLACEHOLDER.search(name)}
    return tokens.keys() - (fillers - {model.tokenizer.eos_token_id})


def _sample_prompt(tokenizer: Any) -> list[int]:
    chat = [{"role": "user", "content": "?"}]
    return encode_prompt(tokenizer, chat, {}, tokenizer.name_or_path) if tokenizer.chat_template else []


def _refuse(differences: list[str]) -> None:
    if not differences:
        return
    shown = differences[:_IDS_SHOWN]
    if len(differences) > _IDS_SHOWN:
        shown.append(f"and {len(differences) - _IDS_SHOWN} more")
    raise OtherTokens(f"The teacher's tokens are not the student's: {'; '.join(shown)}.")
