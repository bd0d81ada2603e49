"""Every optional term at once beside OraRL, in two updates a step, replayed in float64 from the first weights."""

import copy
import json
import re
from statistics import fmean, pstdev
from types import SimpleNamespace

import pytest
import torch
from verl.utils.config import omega_conf_to_dataclass

from tests.conftest import ROOT
from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TEMPERATURE, TINY_RUN, V1, train_tiny_model
from tests.e2e.reference import assert_scored_by, log_probs, planned_advantages, real, trained_advantages
from tests.plain_objective import PlainTeacher, exact_kl, gradient_of, offline_terms, rollout_terms
from tests.release.metric_names import OF_THE_METHOD, OF_THE_OBJECTIVE, OF_THE_ROLLOUTS, released_names
from tests.tiny_model import END, make_model, make_teacher, make_tokenizer, save_tiny_model
from tests.verl_config import verl_config
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient, whole_batch_gradient

ACTOR, OURS = "actor_rollout_ref.actor", "++algorithm.orarl"
N, RATE, STEPS = 4, 0.05, (1, 2)
TASK_OF = {"a": "letters", "bb": "letters", "7": "digits"}
RECIPE = (
    "algorithm.adv_estimator=orarl",
    "algorithm.orarl.teacher.path=teacher",
    "algorithm.orarl.offline.path=demonstrations.jsonl",
    f"{OURS}.teacher.template='{{prompt}} It is {{annotation}}'",
    f"{OURS}.opd.weight=0.1",
    f"{OURS}.offline.preferred_weight=0.2",
    f"{OURS}.offline.origin_weights={{web:0,book:0.4}}",
    f"{OURS}.offline.warmup_steps=1",
    f"{OURS}.scaling.per_task=true",
    f"{OURS}.scaling.floor=0.01",
    f"{OURS}.guards.kl_every=2",
    f"{OURS}.guards.kl_rows=9",
    CUSTOM_REWARD,
    KEEP_BARE,
    f"actor_rollout_ref.rollout.n={N}",
    f"{ACTOR}.use_kl_loss=true",
    f"{ACTOR}.kl_loss_coef=0.1",
    f"{ACTOR}.ppo_mini_batch_size=2",
    f"{ACTOR}.optim.lr={RATE}",
)
# What the recipe and the preset `anchored` should come to. It is written out so that a misread setting shows.
OBJECTIVE = SimpleNamespace(
    opd=SimpleNamespace(weight=0.1, advantage_clip=10), anchor=SimpleNamespace(weight=0.05, reverse=False)
)
# Each with the weight that it should get.
DEMONSTRATIONS = [
    ({"prompt": "Say x.", "response": "=x"}, 0.15),
    ({"prompt": "Say y.", "response": "nonsense", "origin": "web", "weight": 5}, 0),
    ({"prompt": "Say z.", "response": "=z", "origin": "book"}, 0.4),
    ({"prompt": "Count.", "response": "1 2 3", "origin": "book", "weight": 0.9, "finished": False}, 0.9),
    ({"prompt": "Greet me.", "response": "Hello"}, 0.15),
]


def encode(text):
    return make_tokenizer().encode(text)


def examples_at(position):
    """The three that follow `position` in the file's endless order."""
    examples = [
        (encode(f"<turn>{line['prompt']}<end><turn>"), encode(line["response"]) + [END] * line.get("finished", True), w)
        for line, w in DEMONSTRATIONS
        if w
    ]
    return [examples[place % len(examples)] for place in range(position, position + 3)]


def with_notes(rows):
    hint = "<turn>{0} It is ={1}<end><turn>".format
    return [
        row | {"is_oracle": row["session"] == N, "teacher_prompt": encode(hint(row["key"][0], row["key"][0][4:-1]))}
        for row in real(rows)
    ]


@pytest.fixture(
    scope="module",
    params=[[V1], pytest.param([LEGACY, "trainer.n_gpus_per_node=2"], marks=pytest.mark.slow)],
    ids=["v1", "legacy"],
)
def run(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("objective")
    save_tiny_model(folder / "teacher", make_teacher())
    (folder / "demonstrations.jsonl").write_text("".join(json.dumps(line) + "\n" for line, _ in DEMONSTRATIONS))
    rows = [row(task, f"Say {t}.", t, index=0, split="train", oracle=f"={t}") for t, task in TASK_OF.items()]
    return train_tiny_model(folder, rows, *RECIPE, *request.param, presets=["anchored"])


@pytest.fixture(scope="module")
def replay(run):
    """By step, the warm-up being step 0: each update's gradient and metrics, and the model after them."""
    config = verl_config("+orarl=[cpu,anchored]", *TINY_RUN, *RECIPE, "trainer.n_gpus_per_node=2")
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    model, teacher, steps = make_model().double(), PlainTeacher(make_teacher(), TEMPERATURE), {}
    for step in (0, *STEPS):
        gradients, metrics, calls = [], [], run.calls("train", step) or [None]
        for sample in (sample for rows in calls for sample in rows or ()):
            sample["old_log_probs"] = log_probs(model, sample).tolist()
        for number, rows in enumerate(calls):
            loss, figures = offline_terms(model, teacher, examples_at(3 * step)[number :: len(calls)], 0.2)
            gradient = gradient_of(loss, model)
            if rows is not None:
                loss, more = rollout_terms(model, teacher, with_notes(rows), TEMPERATURE, OBJECTIVE, (0.8, 1.2))
                gradient += gradient_of(loss, model) + whole_batch_gradient(model, real(rows), actor, TEMPERATURE)[0]
                figures |= more
            weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
            torch.nn.utils.vector_to_parameters(weights - RATE * gradient, model.parameters())
            gradients.append(gradient)
            metrics.append(figures)
        steps[step] = gradients, metrics, copy.deepcopy(model)
    return steps


@pytest.mark.parametrize("step", [0, *STEPS])
def test_each_update_takes_the_gradient_of_the_plain_objective(run, replay, step):
    assert len(run.gradients(step)) == (2 if step else 1)
    for found, expected in zip(run.gradients(step), replay[step][0], strict=True):
        assert_same_gradient(found, expected)


@pytest.mark.parametrize("step", STEPS)
def test_each_term_is_logged_under_its_own_name(run, replay, step):
    expected = {name: fmean(figures[name] for figures in replay[step][1]) for name in replay[step][1][0]}
    expected |= {"offline/position": 3 * (1 + step), "guards/skipped_updates": 0, "teacher/annotations_missing": 0}
    assert {name: run.metrics(step)[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert expected["guards/approx_kl"] > 1e-4


def test_the_first_rollouts_come_from_the_warmed_up_model_and_the_reference_stays(run, replay):
    rows = real(run.calls("train", 1)[0])
    assert_scored_by(replay[0][2], [row for row in rows if row["session"] != N], "rollout_log_probs")
    assert_scored_by(make_model(), rows, "ref_log_prob")
    assert run.metrics(1)["offline/warmup_nll_last"] == pytest.approx(replay[0][1][0]["offline/nll"], rel=1e-4)


def test_two_tasks_end_with_equal_spread(run):
    planned = planned_advantages(run.rollouts(1), dict.fromkeys(TASK_OF, 1))
    trained = trained_advantages([row for rows in run.calls("train", 1) for row in rows])
    for task in set(TASK_OF.values()):
        keys = [key for key in planned if TASK_OF[key[0][4:-1]] == task]
        before = [planned[key] for key in keys]
        assert [trained[key] for key in keys] == pytest.approx(
            [(a - fmean(before)) / pstdev(before) for a in before], abs=1e-4
        )
        assert run.metrics(1)[f"scaling/{task}/std_after"] == pytest.approx(1)


def test_the_exact_kl_is_measured_every_second_step(run, replay):
    sampled = [row for rows in run.calls("train", 2) for row in real(rows) if row["session"] != N]
    expected = exact_kl(replay[1][2], replay[2][2], sampled, TEMPERATURE)
    assert "guards/exact_kl" not in run.metrics(1)
    assert run.metrics(2)["guards/exact_kl"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("step", STEPS)
def test_every_metric_of_the_release_is_still_logged(request, run, step):
    expected = released_names(step=step)
    if "legacy" in request.node.name:  # the stored log is V1's, and verl's two trainers log different names
        expected = released_names(OF_THE_METHOD + OF_THE_OBJECTIVE + OF_THE_ROLLOUTS, step)
    assert expected - run.metrics(step).keys() == set()


def test_the_manual_lists_every_metric(run):
    page = (ROOT / "docs/reference.md").read_text()
    names = [name for step in STEPS for name in run.metrics(step) if name.startswith(OF_THE_METHOD + OF_THE_OBJECTIVE)]
    assert len(set(names)) > 70

    def as_listed(name):
        """The page gives some prefixes once for a whole table, and writes TASK for a task's name."""
        name = re.sub(r"^(orarl/post_selection_|orarl/|groups/)", "", name)
        return re.sub(r"^scaling/\w+/", "scaling/TASK/", name)

    assert [name for name in names if f"`{as_listed(name)}`" not in page] == []
