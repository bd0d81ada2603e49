"""Which rows the sampler is checked on, and which differences count."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from orarl import OraRLError
from orarl.models.passes.packing import TokenRow
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle
from orarl.training.rows import Prompt, RowKind, ScoredRows
from orarl.training.self_check import Sampled, SamplerCheck

TOKENS = 20
TEXT = Prompt(Oracle("a sample", OracleText("a", "a test"), [5]))
VIDEO = replace(TEXT, media="video")


def make_check(shifts, is_renormalised=False, trained=TOKENS):
    """The actor gives every token -2, and the sampler adds its row's shift."""

    def read(number):
        tokens = TokenRow(torch.ones(3), torch.ones(TOKENS))
        return Sampled(tokens, torch.full((TOKENS,), shifts[number] - 2.0), torch.arange(TOKENS) < trained)

    return SamplerCheck(read, lambda rows: [torch.full((TOKENS,), -2.0) for _ in rows], 0.3, is_renormalised)


def run(check, *prompts):
    """Each prompt has a rollout and an oracle, and is longer than the one before."""
    groups, kinds = np.arange(len(prompts)).repeat(2), [RowKind.SAMPLED, RowKind.ORACLE] * len(prompts)
    return check.check(ScoredRows(prompts, groups, kinds, 0.0 * groups, groups, groups + 1, list))


def test_each_kind_of_prompt_is_checked_once_on_its_longest_when_it_first_comes():
    check = make_check([9, 9, 0.1, 9, -1, 9])
    assert run(check, TEXT, TEXT) == {"guards/sampler_gap": pytest.approx(0.1)}
    assert run(check, TEXT) == {}
    with pytest.raises(OraRLError, match=r"a prompt with video: a token's log-probs differ by 1 .* other pixels"):
        run(check, TEXT, TEXT, VIDEO)


def test_what_top_p_or_top_k_adds_is_no_fault_but_the_opposite_is():
    assert run(make_check([1], is_renormalised=True), TEXT) == {"guards/sampler_gap": 0}
    for shift, is_renormalised in ((1, False), (-0.2, True)):
        with pytest.raises(OraRLError, match="other weights"):
            run(make_check([shift], is_renormalised), TEXT)


def test_a_few_tokens_cannot_stop_a_run_and_those_of_tools_do_not_count():
    assert run(make_check([1], trained=2), TEXT) == {"guards/sampler_gap": 2 / 16}
