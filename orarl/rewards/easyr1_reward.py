"""Between EasyR1's reward functions and verl's: our tasks as one of the former, and any of those as the latter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orarl.data.easyr1_layout import ANNOTATION, pack, unpack
from orarl.data.schema import FORMAT_KEY
from orarl.errors import OraRLError, excerpt
from orarl.rewards.reward_function import Scorer, find_function, load_module
from orarl.rewards.stock_formats import EASYR1_FORMATS, StockFormat
from orarl.tasks import registry


def compute_score(reward_inputs: Sequence[Mapping[str, Any]], task: str | None = None) -> list[dict[str, float]]:
    """Score EasyR1's responses with our tasks. Each score stands under `overall` and under its task's name.

    Args:
        reward_inputs: each has a `response` and a `ground_truth`.
        task: of the ground truths that do not come from the `annotation` column of prepared data.
    """
    scores = []
    for entry in reward_inputs:
        name, truth, extra = unpack(entry["ground_truth"]) or (task, entry["ground_truth"], {})
        if name is None:
            raise OraRLError(
                f"The ground truth {excerpt(truth)} does not name its task. With prepared data, set "
                f"data.answer_key={ANNOTATION}, and with other data, worker.reward.reward_function_kwargs.task."
            )
        result = registry.compute_score(name, entry["response"], truth, extra)
        scores.append({"overall": result["score"], name: result["score"], "annotation_ok": result["annotation_ok"]})
    return scores


@dataclass(frozen=True)
class EasyR1Scorer:
    function: Scorer
    takes_lists: bool
    stock: StockFormat | None  # where it has the name of one of EasyR1's examples
    is_ours: bool

    @classmethod
    def load(cls, path: str, name: str) -> "EasyR1Scorer":
        """Loading the user's file also runs its `register_task` calls in this process."""
        module = load_module(path)
        return cls(
            find_function(module, path, name),
            getattr(module, "REWARD_TYPE", "batch") == "batch",
            EASYR1_FORMATS.get(getattr(module, "REWARD_NAME", "")),
            any(value is compute_score for value in vars(module).values()),
        )

    def __call__(
        self, data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any], **options: Any
    ) -> float:
        """The response's words stand in for its tokens."""
        truth = pack(data_source, ground_truth, extra_info) if FORMAT_KEY in extra_info else ground_truth
        entry = {"response": solution_str, "response_length": len(solution_str.split()), "ground_truth": truth}
        scores = self.function([entry], **options)[0] if self.takes_lists else self.function(entry, **options)
        return float(scores["overall"])
