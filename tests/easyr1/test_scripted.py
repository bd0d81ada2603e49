"""The rollouts of tests/scripted.py through EasyR1's `fit`, against the plan and a gradient computed row by row."""

import copy
from statistics import fmean

import pytest
import torch

from orarl.toolkit.report.logs import find_runs
from tests import scripted
from tests.easyr1.launching import ACTOR, RATE, SPIED, TEMPERATURE, train
from tests.release.metric_names import OF_THE_METHOD, released_names
from tests.tiny_model import make_model, make_teacher, make_tokenizer, response_logits, save_tiny_model

OURS, SELECTED = "algorithm.orarl", "algorithm.adv_estimator=orarl"
REWARD = """
REWARD_TYPE = "sequential"
def main(row):
    return {"overall": int(row["response"][0]) / 9, "tokens": row["response_length"]}
"""
ROLLOUTS = [text for _, texts in scripted.GROUPS.values() for text in texts]
tokenizer = make_tokenizer()


def run_script(folder, *arguments, **options):
    (folder / "reward.py").write_text(REWARD)
    records = [{"prompt": prompt, "answer": oracle} for prompt, (oracle, _) in scripted.GROUPS.items()]
    script = {prompt: texts for prompt, (_, texts) in scripted.GROUPS.items()}
    common = "worker.reward.reward_function=reward.py", f"worker.rollout.n={scripted.N}", "data.max_prompt_length=40"
    return train(folder, records, *SPIED, *common, *arguments, script=script, **options)


def texts(row):
    return tuple(tokenizer.batch_decode([row["prompt"], row["response"]], skip_special_tokens=True))


def is_oracle(row):
    prompt, response = texts(row)
    return response == scripted.GROUPS[prompt][0]


def log_probs(model, row, prompt=None):
    logits = response_logits(model, prompt or row["prompt"], row["response"])[:, : len(tokenizer)]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(logits)), row["response"]]


def clipped(new, old, advantage):
    """With EasyR1's default bounds."""
    ratio = (new - old).exp()
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.3))
    return torch.where(torch.as_tensor(advantage) < 0, loss.clamp(max=torch.as_tensor(-3.0 * advantage)), loss)


def assert_gradient(model, loss, gradient):
    model.zero_grad()
    loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """On two ranks. Micro-batches of 9 suit GRPO's 18 rows on a rank, and not the 12 that are kept."""
    sizes = f"{ACTOR}.micro_batch_size_per_device_for_update=9", f"{ACTOR}.dynamic_batching=false"
    kl = "algorithm.use_kl_loss=true", f"{ACTOR}.micro_batch_size_per_device_for_experience=9"
    return run_script(tmp_path_factory.mktemp("two"), SELECTED, "trainer.n_gpus_per_node=2", *sizes, *kl)


def test_it_keeps_the_rows_and_advantages_that_verl_keeps(run):
    [rows] = run.updates()
    assert {texts(row): row["advantage"] for row in rows} == pytest.approx(scripted.planned_advantages(), abs=1e-6)
    assert run.steps[1].items() >= scripted.FAULTS.items()
    assert "index 3, prompt 'The oracle is rejected.'] the oracle '0 wrong'" in run.log


def test_only_kept_rows_get_the_reference_pass_and_none_the_old_one(run):
    [shares] = run.calls("compute_log_prob")
    assert {texts(row) for share in shares for row in share} == scripted.planned_advantages().keys()
    assert "skip_old_pass is on" in run.log


def test_each_group_s_prompt_is_computed_once(run):
    [rows] = run.updates()
    tokens = sum(map(len, {tuple(row["prompt"]) for row in rows})) + sum(len(row["response"]) for row in rows)
    assert (run.steps[1]["speed/computed_tokens"], "shared_prompt is on" in run.log) == (tokens, True)
    assert "the self-check turned" not in run.log


def test_the_gradient_is_the_whole_batch_s(run):
    model, [rows] = make_model(), run.updates()
    loss = torch.cat([(1e-3 - row["advantage"]) * log_probs(model, row) for row in rows]).mean()  # with the KL loss
    assert_gradient(model, loss, *run.gradients())


def test_easyr1_s_metrics_are_of_every_rollout_and_no_oracle(run):
    metrics, scores = run.steps[1], list(map(scripted.grade, ROLLOUTS))
    assert (metrics["reward/overall"], metrics["critic/score/mean"]) == pytest.approx([fmean(scores)] * 2)
    tokens = fmean(len(text) + 1 for text in ROLLOUTS)
    assert (metrics["reward/tokens"], metrics["response_length/mean"]) == pytest.approx([tokens] * 2)


def test_the_metrics_of_the_release_are_still_logged(run):
    expected = released_names(OF_THE_METHOD) | {"reward/overall", "reward/tokens", "timing_s/reward"}
    assert expected - run.steps[1].keys() == set()


def test_the_report_reads_its_log_and_its_groups(run):
    [found] = find_runs([run.folder / "run"])
    assert found.after == pytest.approx(fmean(map(scripted.grade, ROLLOUTS[:: scripted.N])))
    assert [row.response for row in found.groups[0].rows] == [*ROLLOUTS[: scripted.N], "9 best"]


def test_a_teacher_and_a_kl_penalty_over_padded_updates(tmp_path):
    """Two updates of three whole groups on two ranks. The teacher has more logits than the student."""
    teacher = make_teacher(vocab_size=len(tokenizer) + 7)
    save_tiny_model(tmp_path / "teacher", teacher)
    sizes = f"{ACTOR}.global_batch_size=3", f"{ACTOR}.micro_batch_size_per_device_for_update=1", "trainer.max_steps=2"
    ours = f"{OURS}.keep_negative=1", f"{OURS}.teacher.path=teacher", f"++{OURS}.opd.weight=0.5"
    sizes += f"{ACTOR}.micro_batch_size_per_device_for_experience=2", "trainer.n_gpus_per_node=2"
    run = run_script(tmp_path, SELECTED, *sizes, *ours, "algorithm.kl_coef=0.02", f"{ACTOR}.dynamic_batching=false")
    assert (run.steps[1]["orarl/padding_rows"], "skip_old_pass is off, because" in run.log) == (6, True)

    model, start, gaps = make_model(), make_model().requires_grad_(False), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)
    for rows, gradient in zip(run.updates()[:2], run.gradients(), strict=False):
        task = torch.cat([clipped(log_probs(model, r), log_probs(start, r), r["advantage"]) for r in rows]).mean()
        new, old, taught = (
            torch.cat([log_probs(each, row) for row in rows if not is_oracle(row)]) for each in (model, start, teacher)
        )
        gaps.append((taught.detach() - old).clamp(-10, 10))
        assert_gradient(model, task + 0.5 * clipped(new, old, gaps[-1]).mean(), gradient)
        torch.nn.utils.vector_to_parameters(gradient, [weight.grad for weight in model.parameters()])
        optimizer.step()  # on the run's own gradient, since Adam magnifies rounding
    each = [(gap.mean().item(), gap.std(correction=0).item(), len(gap)) for gap in gaps]
    logged = [run.steps[1][f"opd/{name}"] for name in ("advantage_mean", "advantage_std", "tokens")]
    assert logged == pytest.approx([fmean(values) for values in zip(*each, strict=True)], rel=1e-4)

    # The student has left its reference, so the second step's rewards carry a penalty.
    penalties = {}
    for prompt, response in scripted.rows():
        row = {
            "prompt": tokenizer.encode(f"<turn>{prompt}<end><turn>"),
            "response": tokenizer.encode(f"{response}<end>"),
        }
        penalties[prompt, response] = 0.02 * (log_probs(model, row) - log_probs(start, row)).sum().item()
    rows = [row for update in run.updates()[2:] for row in update]
    expected = scripted.planned_advantages(penalties, keep_negative=1)
    assert expected != pytest.approx(scripted.planned_advantages(keep_negative=1), abs=1e-3)
    assert {texts(row): row["advantage"] for row in rows} == pytest.approx(expected, abs=1e-4)


def test_distillation_alone_from_a_teacher_that_sees_the_annotation(tmp_path):
    ours = f"{OURS}.teacher.path=model", f"{OURS}.opd.weight=1", f"{OURS}.opd.task_weight=0"
    template = f"{OURS}.teacher.template='{{prompt}} Hint: {{annotation}}'"
    sizes = f"{ACTOR}.micro_batch_size_per_device_for_experience=4", "algorithm.disable_kl=true"
    run = run_script(tmp_path, *ours, template, *sizes)
    model, [rows] = make_model(), run.updates()
    assert sorted(texts(row)[1] for row in rows) == sorted(ROLLOUTS)
    teacher, terms = copy.deepcopy(model).requires_grad_(False), []
    for row in rows:
        shown = tokenizer.encode(f"<turn>{texts(row)[0]} Hint: {scripted.GROUPS[texts(row)[0]][0]}<end><turn>")
        student = log_probs(model, row)
        terms.append(-(log_probs(teacher, row, shown) - student.detach()) * student)
    assert_gradient(model, torch.cat(terms).mean(), *run.gradients())


def test_padding_leaves_the_mean_over_rows_as_it_is(tmp_path):
    """The first update has three rows: two on one rank, and one beside padding on the other."""
    sizes = f"{ACTOR}.micro_batch_size_per_device_for_update=3", f"{ACTOR}.micro_batch_size_per_device_for_experience=3"
    sizes += "data.rollout_batch_size=2", f"{ACTOR}.global_batch_size=1"
    ours = f"{OURS}.keep_negative=1", f"{ACTOR}.loss_avg_mode=seq", "algorithm.disable_kl=true"
    run = run_script(tmp_path, SELECTED, *sizes, *ours, "trainer.n_gpus_per_node=2", f"{ACTOR}.dynamic_batching=false")
    model, shares = make_model(), [share[:2] for share in run.calls("update_policy")[0]]
    shares = [[row["advantage"] * log_probs(model, row) for row in share if not row["is_padding"]] for share in shares]
    assert sorted(map(len, shares)) == [1, 2]
    tokens = [sum(map(len, share)) for share in shares]  # by which EasyR1 weighs a micro-batch
    means = [-torch.stack([row.mean() for row in share]).mean() for share in shares]
    assert_gradient(model, sum(m * n for m, n in zip(means, tokens, strict=True)) / sum(tokens), run.gradients()[0])


def test_with_grpo_the_launcher_is_stock(tmp_path_factory):
    runs = [
        run_script(
            tmp_path_factory.mktemp("grpo"), f"{ACTOR}.micro_batch_size_per_device_for_experience=4", module=module
        )
        for module in ("orarl.easyr1", "verl.trainer.main")
    ]
    ours, stock = ({k: v for k, v in run.steps[1].items() if not k.startswith(("timing", "perf"))} for run in runs)
    assert ours == stock
    assert torch.equal(*(run.gradients()[0] for run in runs))
    assert "orarl" not in (runs[0].folder / "run/experiment_config.json").read_text()
