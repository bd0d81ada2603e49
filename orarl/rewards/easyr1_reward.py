"""Reward functions with EasyR1's signature: the one that scores with our tasks, and the way to call any of them."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orarl.errors import OraRLError, excerpt
from orarl.rewards.reward_function import RewardFunction, call_without_exit, find_function, load_module
from orarl.rewards.stock_formats import EASYR1_FORMATS, StockFormat
from orarl.samples.host_layouts import ANNOTATION, FORMAT, pack, unpack
from orarl.samples.sample import FORMAT_KEY, Sample, ground_truth
from orarl.tasks import registry

_THREADS = 16  # for maths, so that the answers that are slow to compare are waited for together


def compute_score(
    reward_inputs: Sequence[Mapping[str, Any]], task: str | None = None, **options: Any
) -> list[dict[str, float]]:
    """Score EasyR1's responses with our tasks. Each score stands under `overall` and under its task's name.

    Args:
        reward_inputs: each has a `response` and a `ground_truth`.
        task: the task of the ground truths that do not come from the `annotation` column of prepared data.
        options: `close_loopholes` and `starts_in_think_block`, as for `orarl.compute_score`.
    """
    if unknown := sorted(options.keys() - {"close_loopholes", "starts_in_think_block"}):
        raise OraRLError(f"orarl's reward function has no argument {unknown[0]}.")
    rows = [_read_entry(entry, task) for entry in reward_inputs]

    def score(row: tuple[str, str, Any, dict[str, Any]]) -> dict[str, float]:
        result = registry.compute_score(*row, **options)
        return {"overall": result["score"], row[0]: result["score"], "annotation_ok": result["annotation_ok"]}

    with ThreadPoolExecutor(_THREADS) as threads:
        waiting = {number: threads.submit(score, row) for number, row in enumerate(rows) if row[0] == "math"}
        return [waiting[number].result() if number in waiting else score(row) for number, row in enumerate(rows)]


def _read_entry(entry: Mapping[str, Any], task: str | None) -> tuple[str, str, Any, dict[str, Any]]:
    name, truth, extra = unpack(entry["ground_truth"]) or (task, entry["ground_truth"], {})
    if name is None:
        raise OraRLError(
            f"The ground truth {excerpt(truth)} does not name its task. With prepared data, set "
            f"data.answer_key={ANNOTATION}, and with other data, worker.reward.reward_function_kwargs.task."
        )
    return name, entry["response"], truth, extra


class EasyR1RewardFunction(RewardFunction):
    def __init__(self, path: str, name: str, options: Mapping[str, Any]) -> None:
        module = load_module(path)
        super().__init__(find_function(module, path, name), options)
        self._takes_batches = getattr(module, "REWARD_TYPE", "batch") == "batch"
        self._stock = EASYR1_FORMATS.get(getattr(module, "REWARD_NAME", ""))
        # EasyR1's samples need not have a `data_source`, so the function's argument `task` may name their task.
        task = options.get("task")
        self.task = task if self.function is compute_score or registry.find_family(task, {}) else None

    def is_ours(self, sample: Sample) -> bool:
        return self.function is compute_score

    def stock_format(self, sample: Sample) -> StockFormat | None:
        return self._stock

    def known_range(self, sample: Sample) -> tuple[float, float] | None:
        return None if self._stock is None else self._stock.reward_range

    def _call(self, sample: Sample, response: str) -> Any:
        """Call the function as EasyR1's reward manager does, but count the response's words in place of its tokens."""
        truth = ground_truth(sample)
        extra_info = sample.get("extra_info") or {}
        if extra_info.get(FORMAT_KEY):
            truth = pack(sample["data_source"], truth, extra_info)
        entry = {"response": response, "response_length": len(response.split()), "ground_truth": truth}
        if self._takes_batches:
            return call_without_exit(self.resolve(sample), [entry], **self.options)[0]["overall"]
        return call_without_exit(self.resolve(sample), entry, **self.options)["overall"]

    def reads_prepared_annotations(self) -> bool:
        """Return whether the function hands a value of the column `annotation` on to our tasks."""
        sample = {"data_source": "video_qa", "reward_model": {"ground_truth": "A"}, "extra_info": {FORMAT_KEY: FORMAT}}
        calls_before = registry.score_calls
        with contextlib.suppress(Exception):  # a function that expects another column may raise anything
            self.score(sample, "<answer>A</answer>")
        return registry.score_calls > calls_before
