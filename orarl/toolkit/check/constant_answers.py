"""Measures how much of each task's reward one constant answer earns. A model can learn that without looking."""

import contextlib
import functools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import Sample, as_text, ground_truth
from orarl.tasks.geometry import SCALE, Box, Point, Span
from orarl.tasks.maths.marks import box
from orarl.tasks.registry import BUILT_IN, TASKS, read_truth, write_oracle
from orarl.tasks.segmentation import Segment
from orarl.tasks.spatial_temporal_grounding import Tube
from orarl.tasks.task import Extra
from orarl.tasks.tracking import Track

_COMMONEST = 3
_COPIED = 12  # annotations that are tried as they are, where hardly any two are equal
_WHOLE_IMAGE: Box = (0, 0, SCALE, SCALE)
_CORNERS: list[Point] = [(0, 0), (SCALE, 0), (0, SCALE)]
_SAMPLES, _SAMPLES_FOR_A_USERS_FUNCTION = 200, 50  # A user's function may call a sandbox or a model.
_FEWEST = 2  # One sample's own annotation is a perfect constant answer.


def _write_guesses(family: str, annotations: Sequence[Any], extra_info: Extra) -> list[str]:
    """Return responses that may score on many of these annotations, of a built-in task and in one sample's format."""
    if family == "math":
        annotations = [annotation._replace(text=box(annotation.answer)) for annotation in annotations]
    oracle = functools.partial(write_oracle, TASKS[family], extra_info=extra_info)
    guesses = _find_commonest(map(oracle, annotations))
    if family != "video_qa" and TASKS[family].needs_media:
        made_up = _MADE_UP[family](annotations) if family in _MADE_UP else ()
        guesses += map(oracle, [*made_up, *annotations[:_COPIED]])
    return list(dict.fromkeys(guesses))


def _find_commonest(texts: Iterable[str]) -> list[str]:
    return [text for text, _ in Counter(texts).most_common(_COMMONEST)]


def _middle(items: Iterable[Sequence[float]]) -> Any:
    return tuple(round(median(numbers), 1) for numbers in zip(*items, strict=True))


def _guess_spans(spans: Sequence[Span]) -> list[Span]:
    return [_middle(spans), (0, _middle(spans)[1]), (0, max(end for _, end in spans))]


def _guess_boxes(boxes: Iterable[Box]) -> list[Box]:
    return [_middle(boxes), _WHOLE_IMAGE]


def _guess_tracks(tracks: Sequence[Track]) -> Iterator[Track]:
    seconds = sorted({second for track in tracks for second in track})
    for guess in _guess_boxes(corners for track in tracks for corners in track.values()):
        yield dict.fromkeys(seconds, guess)


def _guess_tubes(tubes: Sequence[Tube]) -> list[Tube]:
    spans = _guess_spans([tube.span for tube in tubes])
    return [Tube(span, track) for track in _guess_tracks([tube.track for tube in tubes]) for span in spans]


def _guess_segments(segments: Sequence[Segment]) -> Iterator[Segment]:
    times = [segment.time for segment in segments if segment.time is not None]
    centre = _middle(point for segment in segments for point in segment.positives)
    for guess in _guess_boxes(segment.box for segment in segments):
        time = round(median(times), 1) if times else None
        yield replace(segments[0], box=guess, positives=[centre] * 3, negatives=_CORNERS, time=time)


_MADE_UP: dict[str, Callable[[Any], Iterable[Any]]] = {
    "temporal_grounding": lambda annotations: ([span] for span in _guess_spans([spans[0] for spans in annotations])),
    "spatial_grounding": lambda annotations: ([guess] for guess in _guess_boxes(boxes[0] for boxes in annotations)),
    "tracking": _guess_tracks,
    "spatial_temporal_grounding": _guess_tubes,
    "segmentation": _guess_segments,
}


class ConstantAnswers:
    def __init__(self, reward: RewardFunction, writers: Writers) -> None:
        self._reward, self._writers = reward, writers
        self._random = random.Random(0)
        self._seen = Counter[str]()
        self._drawn: dict[str, list[Sample]] = defaultdict(list)  # for each data source, an even draw from all of it

    def add(self, sample: Sample) -> None:
        source = str(sample.get("data_source"))
        self._seen[source] += 1
        drawn, without_media = self._drawn[source], {**sample, "images": None, "videos": None}
        if len(drawn) < (_SAMPLES if self._reward.is_ours(sample) else _SAMPLES_FOR_A_USERS_FUNCTION):
            drawn.append(without_media)
        elif (place := self._random.randrange(self._seen[source])) < len(drawn):
            drawn[place] = without_media

    def measure(self) -> dict[str, dict[str, Any]]:
        """Return the best answer that was tried for each data source, with its mean score and the number of samples."""
        results = {}
        for source, samples in sorted(self._drawn.items()):
            if len(samples) >= _FEWEST and (guesses := self._guess(samples)):
                scores = {guess: fmean(self._score(sample, guess) for sample in samples) for guess in guesses}
                best = max(scores, key=scores.__getitem__)
                results[source] = {"answer": best, "score": scores[best], "rows": len(samples)}
        return results

    def _guess(self, samples: list[Sample]) -> list[str]:
        family = self._writers.find_scoring_task(samples[0]) or ""
        if family not in BUILT_IN or TASKS[family] is not BUILT_IN[family]:
            by_truth = {as_text(ground_truth(sample)): sample for sample in samples}
            commonest = _find_commonest(as_text(ground_truth(sample)) for sample in samples)
            return list(filter(None, (self._writers.write(by_truth[truth]).text for truth in commonest)))
        annotations = []
        for sample in samples:
            with contextlib.suppress(ValueError):
                extra = sample.get("extra_info") or {}
                annotations.append(read_truth(TASKS[family], ground_truth(sample), extra, sample.get("data_source")))
        return _write_guesses(family, annotations, samples[0].get("extra_info") or {}) if annotations else []

    def _score(self, sample: Sample, response: str) -> float:
        """Give 0 where the reward function fails, which it may on an answer that suits another sample."""
        with contextlib.suppress(Exception):
            score = self._reward.score(sample, response)
            return score if abs(score) < 1e100 else 0.0
        return 0.0
