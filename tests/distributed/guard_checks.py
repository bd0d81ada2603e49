"""The guards in our worker. Each fault is in one row, so the other ranks must hear of it."""

import math
from dataclasses import replace

import pytest
import torch

from orarl.config import read_settings
from tests.conftest import ROOT
from tests.distributed.objective_checks import EXAMPLES, objective_of
from tests.distributed.working import ACTOR, make_rows, save, start_worker, update, whole
from tests.plain_objective import exact_kl
from tests.tiny_model import make_model, make_teacher, response_log_probs

POISON = 95  # a token in no other row


def guards(**settings):
    return read_settings({"guards": settings}).objective


def rows_with_nan():
    rows = make_rows(5)
    rows[3]["advantages"][0] = math.nan
    return rows


def check_a_loss_that_is_not_finite_stops_every_rank_and_is_saved(rank):
    worker, _ = start_worker(rank, make_model())
    before, rows = whole(worker), rows_with_nan()
    with pytest.raises(
        FloatingPointError, match=r"loss is not finite in step 1, update 1: the term `policy` on \[row 3\]\."
    ):
        update(worker, rank, rows, micro_batch_size_per_gpu=None)
    assert torch.equal(whole(worker), before)
    assert not worker.actor.engine.optimizer.state

    files = [torch.load(rank.folder / f"step_1_update_1/rank_{n}.pt", weights_only=True) for n in range(rank.count)]
    saved = sorted((row for file in files for row in file["rows"]), key=lambda row: row["sample"])
    assert {(file["format"], file["step"]) for file in files} == {(1, 1)}
    assert [(row["prompt"].tolist(), row["response"].tolist()) for row in saved] == [
        (row["prompts"], row["responses"]) for row in rows
    ]
    replayed = [row["advantages"] @ response_log_probs(make_model(), row["prompt"], row["response"]) for row in saved]
    assert [loss.isnan().item() for loss in replayed] == [False, False, False, True, False]


def check_only_the_terms_at_fault_are_named(rank):
    teacher = make_teacher()
    teacher.get_input_embeddings().weight.data[POISON] = math.nan
    terms = {"opd": {"weight": 1}, "offline": {"path": "-", "weight": 1}}
    objective = objective_of(terms, save(rank, "poisoned", teacher))
    worker, _ = start_worker(rank, make_model(), objective=objective)
    rows, examples = make_rows(5), [*EXAMPLES[:2], replace(EXAMPLES[2], weight=1e38)]
    rows[1]["prompts"][0] = POISON
    with pytest.raises(FloatingPointError, match=r": the term `opd` on \[row 1\]; the term `offline` on \[line 3\]\."):
        update(worker, rank, rows, None, objective, examples)
    assert_saved_as_by_the_release(rank)


def assert_saved_as_by_the_release(rank):
    """The stored batch comes from the check above, under release 0babcc4."""
    files = [torch.load(rank.folder / f"step_1_update_1/rank_{n}.pt") for n in range(rank.count)]
    saved = {row["sample"]: row for file in files for row in file["rows"]}
    released = {row["sample"]: row for row in torch.load(ROOT / "tests/release/stored/nonfinite_batch.pt")["rows"]}
    assert saved.keys() == released.keys()
    for sample, row in released.items():
        for name, value in row.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(saved[sample][name], value, rtol=0, atol=1e-3, equal_nan=True)
            else:
                assert saved[sample][name] == value, (sample, name)


def check_a_gradient_that_is_not_finite_is_traced_to_its_row(rank):
    worker, _ = start_worker(rank, make_model())
    model, before, rows = worker.actor.engine.module, whole(worker), make_rows(5)
    rows[2]["prompts"][0] = POISON

    def poison_the_way_back(_, __, inputs, output):
        factor = math.inf if (inputs["input_ids"] == POISON).any() else 1
        output.logits.register_hook(lambda gradient: gradient * factor)

    hook = model.register_forward_hook(poison_the_way_back, with_kwargs=True)
    with hook, pytest.raises(FloatingPointError, match=r"The gradient is not .*: the term `policy` on \[row 2\]\."):
        update(worker, rank, rows, micro_batch_size_per_gpu=None)
    assert torch.equal(whole(worker), before)

    step = worker.actor.runner.optimizer_step
    worker.actor.runner.optimizer_step = lambda: (model.model.norm.weight.grad.mul_(math.inf), step())[1]
    with pytest.raises(
        FloatingPointError, match=r"no single row shows it.* `policy` on all of \[row 0\], .*\[row 4\]\."
    ):
        update(worker, rank, rows)


def check_skipping_counts_and_goes_on_up_to_its_limit(rank):
    objective = guards(on_nonfinite="skip", max_skips=1)
    (worker, _), (unharmed, _) = (start_worker(rank, make_model(), f"{ACTOR}.optim.lr=0.01") for _ in range(2))
    before = whole(worker)
    assert update(worker, rank, rows_with_nan(), None, objective)["guards/skipped_updates"] == 1
    assert torch.equal(whole(worker), before)
    counts = [
        update(each, rank, make_rows(5), None, objective)["guards/skipped_updates"] for each in (worker, unharmed)
    ]
    assert counts == [1, 0]
    assert torch.equal(whole(worker), whole(unharmed))
    with pytest.raises(FloatingPointError, match="max_skips=1 allows no more"):
        update(worker, rank, rows_with_nan(), None, objective)


def check_the_exact_kl_of_an_update_and_its_limit(rank):
    worker, _ = start_worker(rank, make_model(), f"{ACTOR}.optim.lr=0.01")
    rows = [row | {"is_oracle": number == 0} for number, row in enumerate(make_rows(5))]
    metrics = update(worker, rank, rows, None, guards(kl_every=1, kl_rows=2, kl_limit=100), temperature=0.7)
    after = make_model()
    torch.nn.utils.vector_to_parameters(whole(worker), after.parameters())
    expected = exact_kl(make_model().double(), after.double(), [rows[1], rows[3]], 0.7)
    assert metrics["guards/exact_kl"] == pytest.approx(expected, rel=1e-4)
    assert expected > 0.01

    assert "guards/exact_kl" not in update(worker, rank, rows, None, guards(kl_every=2))
    with pytest.raises(RuntimeError, match=r"Step 1 moved the actor by KL.* over .*kl_limit=1e-06"):
        update(worker, rank, rows, None, guards(kl_every=1, kl_limit=1e-6))
