"""Teachers at servers: what they are asked, and how a run learns that one is wrong, slow or dead."""

import re
import string
from types import SimpleNamespace

import pytest
import torch

from orarl import OraRLError
from orarl.config import read_settings
from orarl.losses.anchor import LOG_FLOOR
from orarl.models.passes.packing import TokenRow
from orarl.oracles.finding import OracleText
from orarl.training.objective_check import check_objective
from tests.teacher_server import serving
from tests.tiny_model import END, make_teacher, make_tokenizer, response_log_probs

PROMPT, RESPONSE = [2, 9, 8], [7, 30, 1]
STUDENT = SimpleNamespace(tokenizer=make_tokenizer(), generation_config=None)


@pytest.fixture
def server():
    with serving(make_teacher()) as running:
        yield running


def check(sampled_at=1, opd=1, **teacher):
    objective = read_settings({"teacher": teacher, "opd": {"weight": opd}}).objective
    sizes = {"lengths": (100, 50), "prompts_per_step": 1, "seed": None, "temperature": sampled_at}
    return check_objective(objective, STUDENT, pytest.fail, template_options={}, **sizes)


def read(served, response=RESPONSE, count=1):
    row = TokenRow(torch.tensor(PROMPT), torch.tensor(response))
    return served.read([row] * count, ["mine"] * count, ["the row"] * count)[0].tolist()


@pytest.mark.parametrize("ending", ["/v1", "/v1/", "", "/v1/completions"])
def test_it_returns_the_response_s_log_probs_and_loads_no_model(server, ending):
    checked = check(server=server.url.removesuffix("/v1") + ending, path="too big to load")
    expected = response_log_probs(server.model, PROMPT, RESPONSE).tolist()
    assert (checked.teacher, read(checked.teacher_prompts.served)) == (None, pytest.approx(expected, abs=1e-5))


def test_an_id_that_only_pads_the_vocabulary_is_not_sent(server):
    values = read(check(server=server.url).teacher_prompts.served, [7, 5000, 1])
    assert (values[1], server.requests[-1]["prompt"]) == (pytest.approx(LOG_FLOOR), [*PROMPT, 7, END, 1])


def test_only_the_key_that_was_named_is_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    monkeypatch.setenv("MINE", "secret")
    check(server=server.url), check(server=server.url, api_key_env="MINE")
    assert [request["key"] for request in server.requests] == [None, "Bearer secret"]


def test_a_busy_or_slow_server_is_asked_again(server):
    served = check(server=server.url, retries=3, timeout=0.5).teacher_prompts.served
    server.faults += [503, "slow", 429]
    assert (len(read(served)), server.faults) == (len(RESPONSE), [])


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([500, 500], 'answered 500, \'{"message": "Not now."}\''),
        ([400], "answered 400"),
        (["slow", "slow"], "did not answer within 0.5 s, in 2 attempt(s). Raise algorithm.orarl.teacher.timeout"),
        (["no echo"], "returned 1 log-probs for a prompt of 6 tokens"),
        (["no first token"], "returned 6 log-probs for a prompt of 6 tokens"),
        (["page"], "did not answer in OpenAI's format"),
    ],
)
def test_the_first_lasting_failure_stops_the_step_and_names_the_row(server, faults, message):
    served = check(server=server.url, retries=1, timeout=0.5, concurrency=1).teacher_prompts.served
    server.faults += faults
    with pytest.raises(OraRLError, match=re.escape(f"[the row]: the teacher at {server.url} {message}")):
        read(served, count=50)
    assert len(server.requests) == 1 + len(faults)


def test_a_server_that_has_died_is_named():
    with serving(make_teacher()) as server:
        served = check(server=server.url, retries=1).teacher_prompts.served
    with pytest.raises(OraRLError, match=r"could not be reached in 2 attempt.*resumes from the last checkpoint"):
        read(served)


@pytest.mark.parametrize(
    ("options", "teacher", "message"),
    [
        (
            {"tokenizer": make_tokenizer(string.printable[:-3][::-1])},
            {"tokenizer": "./absent"},
            r"its own tokenizer was not found. Set algorithm\.orarl\.teacher\.tokenizer",
        ),
        ({"context": 156}, {}, "reads 156 tokens, but needs .* = 157"),
        ({"names": ("a", "b")}, {}, r"Set algorithm\.orarl\.teacher\.model to one of the 2"),
        ({}, {"model": "bigg"}, "Did you mean big"),
        ({}, {"api_key_env": "NOT_SET_ANYWHERE"}, "that one is not set"),
        ({}, {"temperature": 0.7}, "temperature must be 1 or null with a server"),
        ({}, {"by_source": {"math": "localhost:8000"}}, "by_source must map data sources to URLs"),
    ],
)
def test_a_wrong_teacher_is_refused_before_the_first_step(options, teacher, message):
    with serving(make_teacher(), **options) as server, pytest.raises(OraRLError, match=message):
        check(server=server.url, **teacher)


def test_a_sample_that_no_server_can_teach_is_refused(server):
    prompts, text = check(by_source={"math": server.url}).teacher_prompts, OracleText("", "")
    with pytest.raises(OraRLError, match="no teacher for the data source code, only for math"):
        prompts.build({"data_source": "code", "raw_prompt": [{"role": "user", "content": "?"}]}, text)
    with pytest.raises(OraRLError, match="a teacher at a server reads only text"):
        prompts.build({"data_source": "math", "raw_prompt": [{"role": "user", "content": [{"type": "image"}]}]}, text)


def test_another_temperature_and_an_idle_server_are_pointed_out(server):
    assert "the student's are at 0.7" in check(0.7, server=server.url).findings[-1][1]
    assert check(0.7, server=server.url, temperature=1, opd=0).findings[-1][1].startswith("Teacher: no server is asked")
