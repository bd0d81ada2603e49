"""The reward manager of a run that does not train on rewards, whose data then needs nothing but prompts."""

import contextlib
from typing import Any

from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager


class OptionalReward(NaiveRewardManager):
    """Scores the samples that verl's own reward functions know, for the metrics, and gives the others 0."""

    async def run_single(self, data: Any) -> dict[str, Any]:
        sample = data[-1].non_tensor_batch
        if sample.get("data_source") and (sample.get("reward_model") or {}).get("ground_truth") is not None:
            with contextlib.suppress(NotImplementedError):  # verl raises this for a data source that it does not know.
                score = (await super().run_single(data))["reward_score"]
                return {"reward_score": score, "reward_extra_info": {"acc": float(score > 0)}}
        return {"reward_score": 0.0, "reward_extra_info": {"acc": 0.0}}
