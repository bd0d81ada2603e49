"""verl's own distillation beside oracles: two teachers by data source, on the sampled tokens alone."""

import pytest
import torch

from tests.e2e.launching import LEGACY, V1
from tests.e2e.reference import TEMPERATURE
from tests.e2e.scripting import FIRST_DIGIT, SWITCH, assert_step, plan_of, train_on_queues
from tests.plain_objective import picked
from tests.tiny_model import make_model, make_teacher, response_logits, save_tiny_model
from tests.verl_data import row

ROLLOUTS, ORACLE, TOP_K, WEIGHT = ["2 a", "7 bb", "0 cccc", "4 d"], "9 right", 5, 0.3
PROMPTS = {"A sum.": "math", "A loop.": "code", "One more sum.": "math"}
LOSS = "distillation.distillation_loss"
COMMAND = (
    SWITCH,
    FIRST_DIGIT,
    f"actor_rollout_ref.rollout.n={len(ROLLOUTS)}",
    "distillation.enabled=true",
    "distillation.nnodes=1",
    f"{LOSS}.distillation_loss_coef={WEIGHT}",
    f"{LOSS}.topk={TOP_K}",
    *(
        f"+distillation.teacher_models.{name}={{key:{name},model_path:{name},num_replicas:2,inference:{{name:vllm}}}}"
        for name in ("math", "code")
    ),
)
FORWARD_KL = f"{LOSS}.loss_mode=forward_kl_topk", f"{LOSS}.use_task_rewards=false"
AS_ADVANTAGES = f"{LOSS}.loss_mode=k1", f"{LOSS}.use_policy_gradient=true"
PLAIN = "++algorithm.orarl.speed={response_logits:false,shared_prompt:false,skip_old_pass:false}"
TWO_RANKS = "trainer.n_gpus_per_node=2"


def make_teachers():
    return {"math": make_teacher(), "code": make_teacher("qwen2")}


def forward_kl(ours, theirs, tokens):
    values, ids = theirs.topk(TOP_K)
    return (values.exp() * (values - ours.gather(1, ids))).sum(-1).clamp(min=0)


def reverse_kl_as_advantage(ours, theirs, tokens):
    student = picked(ours, tokens)
    return (student - picked(theirs, tokens)).detach() * student


@pytest.mark.parametrize(
    ("setup", "token_losses"),
    [
        pytest.param([V1, *FORWARD_KL], forward_kl, id="v1, top k"),
        pytest.param([LEGACY, TWO_RANKS, *FORWARD_KL, PLAIN], forward_kl, id="legacy, plain", marks=pytest.mark.slow),
        pytest.param([V1, TWO_RANKS, *AS_ADVANTAGES], reverse_kl_as_advantage, id="v1, k1", marks=pytest.mark.slow),
    ],
)
def test_the_oracles_train_through_ppo_and_only_the_rollouts_are_distilled(tmp_path, setup, token_losses):
    teachers = make_teachers()
    for name, teacher in teachers.items():
        save_tiny_model(tmp_path / name, teacher)
    rows = [row(source, prompt, "9", oracle=ORACLE) for prompt, source in PROMPTS.items()]
    run = train_on_queues(tmp_path, rows, dict.fromkeys(PROMPTS, ROLLOUTS), *COMMAND, *setup)

    def distillation(model, rows):
        losses = []
        for each in (each for each in rows if each["session"] < len(ROLLOUTS)):
            teacher = teachers[PROMPTS[each["key"][0]]].double().requires_grad_(False)
            ours = (response_logits(model, each["prompts"], each["responses"]) / TEMPERATURE).log_softmax(-1)
            theirs = response_logits(teacher, each["prompts"], each["responses"]).log_softmax(-1)
            losses.append(token_losses(ours, theirs, each["responses"]))
        return WEIGHT * torch.cat(losses).mean()

    expected = {key: value for prompt in PROMPTS for key, value in plan_of(prompt, ROLLOUTS, ORACLE).items()}
    assert_step(run, make_model().double(), expected, further_loss=distillation)
    assert run.metrics(1)["actor/distillation/loss"] > 0
    assert ("use_task_rewards=True, because" in run.log) == (token_losses is forward_kl)
