"""The layouts that are tables with columns of their own: QVHighlights, NExT-QA, VSI-Bench, GSM8K and verl's."""

from typing import Any

from orarl.data.layouts.layout import Layout
from orarl.data.records import Values, as_list
from orarl.errors import OraRLError, excerpt
from orarl.tasks.numbers import read_number
from orarl.tasks.video_qa import LETTERS

_NEXT_QA_OPTIONS = [f"a{number}" for number in range(5)]


def _with(values: Values, **fields: Any) -> Values:
    return values | {name: value for name, value in fields.items() if value is not None}


def _qvhighlights(values: Values) -> Values:
    get = values.get
    return _with(
        values, video=get("vid"), answer=get("relevant_windows"), video_second=get("duration"), problem_id=get("qid")
    )


def _next_qa(values: Values) -> Values:
    letter = None
    if "answer" in values:
        if (index := read_number(values["answer"])) not in range(len(_NEXT_QA_OPTIONS)):
            raise OraRLError(f"its answer {excerpt(values['answer'])} is not an option's number, from 0 to 4")
        letter = LETTERS[int(index)]
    options = [f"{letter}. {values.get(name, '')}" for letter, name in zip(LETTERS, _NEXT_QA_OPTIONS, strict=False)]
    return _with(values, options=options, answer=letter, problem_id=values.get("qid"))


def _vsi_bench(values: Values) -> Values:
    if "scene_name" not in values or "dataset" not in values:
        raise OraRLError("it has no `dataset` or no `scene_name`")
    return _with(values, video=f"{values['dataset']}/{values['scene_name']}", problem_id=values.get("id"))


def _verl(values: Values) -> Values:
    extra_info, reward_model = values.get("extra_info") or {}, values.get("reward_model")
    if not (isinstance(extra_info, dict) and isinstance(reward_model, dict)):
        raise OraRLError("its `reward_model` or its `extra_info` is not an object")
    source, question = values.get("data_source"), extra_info.get("question")
    if question is not None:  # without the instruction of another reward function
        turns = (turn for turn in as_list(values.get("prompt")) if isinstance(turn, dict))
        question = [*(turn for turn in turns if turn.get("role") == "system"), {"role": "user", "content": question}]
    return _with(
        _with({}, **extra_info) | values,
        problem=question,
        answer=reward_model.get("ground_truth"),
        solution=extra_info.get("solution") or extra_info.get("answer"),
        task="math" if source == "openai/gsm8k" else source,
    )


QVHIGHLIGHTS = Layout(
    convert=_qvhighlights, task="temporal_grounding", marks=frozenset({"qid", "query", "vid"}), names_media_by_id=True
)
NEXT_QA = Layout(
    convert=_next_qa, task="video_qa", marks=frozenset({"video", "question", "a0", "a1"}), names_media_by_id=True
)
VSI_BENCH = Layout(
    convert=_vsi_bench,
    task="spatial_intelligence",
    marks=frozenset({"dataset", "scene_name", "question_type"}),
    names_media_by_id=True,
)
GSM8K = Layout(task="math")
VERL = Layout(convert=_verl, marks=frozenset({"prompt", "reward_model"}))
