"""Does sampling from a prefix of the worked solution help `auto`? The plugin does not do it, and this is the evidence.

    python benchmarks/prefixes.py

It trains on twelve look-ups in a row, in the quick loop, with and without the first stage and for two lengths of time.
Each figure is the validation reward at the best of three rates, in the mean over three seeds.
"""

import logging
from collections.abc import Sequence
from statistics import fmean

from quick_loop import AUTO, Inputs, QuickRun, Row

from orarl.samples.sample import Sample
from orarl.training.rows import RowKind

SECONDS, RATES, SEEDS = (0.5, 2.0), (3e-4, 1e-3, 3e-3), (10, 11, 12)
_CHANGE = 0.25  # of the solution


class WithPrefixes(QuickRun):
    """A group that fails altogether lengthens its prompt's prefix, and any other shortens it.

    A prompt's first visit gets the mean prefix of the latest step's next visits, since few prompts come round again.
    """

    shares: dict[str, float] | None = None
    usual_share = 0.0

    def sample(self, samples: Sequence[Sample], groups: list[int]) -> list[Row]:
        shares = self.shares = self.shares or {}
        solutions = [sample["extra_info"]["oracle"] for sample in samples]
        given = [shares.get(solution, self.usual_share) for solution in solutions]
        tokens = map(self.inputs.tokenizer.encode, solutions)
        prefixes = [whole[: round(share * len(whole))] for whole, share in zip(tokens, given, strict=True)]
        prompts = [(*samples[group]["tokens"], *prefixes[group]) for group in groups]
        limits = [self.inputs.task.response_tokens - len(prefixes[group]) for group in groups]
        rests = self.model.generate(prompts, limits, is_greedy=False)
        rows = [
            Row(g, RowKind.SAMPLED, prefixes[g] + rest, len(prefixes[g])) for g, rest in zip(groups, rests, strict=True)
        ]
        for group, solution in enumerate(solutions):
            succeeds = any(self.inputs.score(samples[group], row.response) for row in rows if row.group == group)
            shares[solution] = min(max(given[group] + (-_CHANGE if succeeds else _CHANGE), 0), 1 - _CHANGE)
        self.usual_share = fmean(shares[solution] for solution in solutions)
        return rows


def main() -> None:
    inputs = Inputs("long")
    for imitates in (True, False):
        for seconds in SECONDS:
            section = AUTO | {"imitation": {"enable": imitates}, "time": {"limit": seconds}}
            rewards = []
            for kind in (QuickRun, WithPrefixes):
                runs = [kind(inputs, section, True, seed) for seed in SEEDS]
                rewards.append(max(fmean(run.finish(rate) for run in runs) for rate in RATES))
            stage = "with" if imitates else "without"
            print(f"{seconds} s {stage} the first stage: {rewards[0]:.2f} as it is, {rewards[1]:.2f} with prefixes")


if __name__ == "__main__":
    logging.getLogger("orarl").setLevel(logging.ERROR)
    main()
