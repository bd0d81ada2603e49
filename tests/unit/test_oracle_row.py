from types import SimpleNamespace

import pytest

from orarl import OraRLError
from orarl.models.turns import TurnEnd, find_turn_end
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Fault, OracleLedger, build_oracle, refuse_mostly_bad
from tests.tiny_model import END, SPECIAL, make_tokenizer

TOKENIZER = make_tokenizer()
TURN = SPECIAL.index("<turn>")


def oracle(text, name="sample", max_tokens=4):
    return build_oracle(name, OracleText(text, "a test"), TOKENIZER, TurnEnd(END, frozenset({END})), max_tokens)


@pytest.mark.parametrize("text", ["abc", "abc<end>"])
def test_an_oracle_ends_its_turn_once_and_may_fill_the_limit(text):
    assert oracle(text).token_ids == [*TOKENIZER.encode("abc"), END]


@pytest.mark.parametrize(
    ("text", "fault"),
    [("", Fault.MISSING), ("<end>", Fault.MISSING), ("a<end>b", Fault.MISSING), ("abcd", Fault.TOO_LONG)],
)
def test_a_text_that_no_rollout_could_be_is_left_out_whole(text, fault):
    assert (oracle(text).fault, oracle(text).token_ids) == (fault, [])


@pytest.mark.parametrize(("score", "fault"), [(-1, Fault.REJECTED), (None, Fault.REJECTED), (0, None)])
def test_the_bottom_of_the_range_rejects_an_oracle(score, fault):
    assert oracle("a").scored(score, lowest=-1).fault is fault


def test_mostly_bad_oracles_stop_the_first_step_with_an_example_and_the_fix():
    oracles = [oracle("a").scored(1, 0), oracle("b", "second").scored(0, 0), oracle("c").scored(0, 0)]
    with pytest.raises(OraRLError, match=r"2 of the first step's 3.*\[second\] the oracle 'b'.*scored 0.*template"):
        refuse_mostly_bad(oracles)
    refuse_mostly_bad(oracles[:2])  # half is not most


def test_bad_oracles_are_counted_each_time_and_named_once(caplog):
    ledger, long = OracleLedger(), oracle("abcd", "long one")
    first = ledger.record([oracle("a").scored(0.5, 0), long], ["task"] * 2)
    assert (first["orarl/oracles_too_long"], first["orarl/oracle_score_mean"]) == (1, 0.5)
    assert ledger.record([long, long], ["task"] * 2)["orarl/oracles_too_long"] == 2
    assert caplog.text.count("[long one]") == 1


def test_a_turn_ends_with_the_stop_token_that_the_template_uses():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<turn>\n{% endfor %}"
    assert find_turn_end(tokenizer, SimpleNamespace(eos_token_id=[END, TURN])) == TurnEnd(TURN, frozenset({END, TURN}))
    assert find_turn_end(tokenizer, None).token_id == END  # the template's token would not stop this model


def test_a_model_that_cannot_stop_is_refused():
    tokenizer = make_tokenizer()
    tokenizer.eos_token = None
    with pytest.raises(OraRLError, match="eos_token"):
        find_turn_end(tokenizer, None)
