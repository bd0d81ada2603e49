"""OPD from teachers at servers, by data source, beside one on the training ranks."""

import pytest
import torch

from tests.e2e.launching import LEGACY, V1
from tests.e2e.reference import log_probs
from tests.e2e.scripting import FIRST_DIGIT, SWITCH, assert_step, plan_of, train_on_queues
from tests.teacher_server import serving
from tests.tiny_model import make_model, make_teacher, make_tokenizer, response_log_probs, save_tiny_model
from tests.verl_data import row

ROLLOUT, ORACLE = "2 abc", "9 right"
PROMPTS = {"A sum.": "openai/math", "A loop.": "code", "A poem.": "poems"}
OURS = "++algorithm.orarl"


@pytest.mark.parametrize("trainer", [V1, pytest.param(LEGACY, marks=pytest.mark.slow)])
def test_each_data_source_s_single_rollout_is_distilled_from_its_own_teacher(tmp_path, trainer):
    teachers = {"openai/math": make_teacher("qwen2"), "code": make_teacher("mistral"), "poems": make_teacher("qwen3")}
    save_tiny_model(tmp_path / "local", teachers["poems"])
    rows = [row(source, prompt, "9", oracle=ORACLE) for prompt, source in PROMPTS.items()]
    with serving(teachers["openai/math"]) as first, serving(teachers["code"], names=("small", "big")) as second:
        first.faults += [None, 503, 503]  # after the check of its tokens
        servers = f"{OURS}.teacher.by_source={{openai/math:{first.url},code:{{server:{second.url},model:big}}}}"
        teacher = servers, f"{OURS}.teacher.path=local", f"{OURS}.teacher.temperature=1", f"{OURS}.opd.weight=0.5"
        template = f"{OURS}.teacher.template='{{prompt}} Hint: {{annotation}}'"
        command = SWITCH, FIRST_DIGIT, trainer, "actor_rollout_ref.rollout.n=1", *teacher, template
        run = train_on_queues(tmp_path, rows, {prompt: [ROLLOUT] for prompt in PROMPTS}, *command)

    def opd(model, rows):
        terms = []
        for each in (each for each in rows if each["session"] == 0):
            prompt, student = each["key"][0], log_probs(model, each)
            shown = make_tokenizer().encode(f"<turn>{prompt} Hint: {ORACLE}<end><turn>")
            taught = response_log_probs(teachers[PROMPTS[prompt]].double(), shown, each["responses"])
            terms.append(-(taught - student).detach().clamp(-10, 10) * student)
        return 0.5 * torch.cat(terms).mean()

    expected = {key: value for prompt in PROMPTS for key, value in plan_of(prompt, [ROLLOUT], ORACLE).items()}
    assert_step(run, make_model().double(), expected, further_loss=opd)
    assert (len(first.requests), len(second.requests)) == (4, 2)  # No oracle is sent.
