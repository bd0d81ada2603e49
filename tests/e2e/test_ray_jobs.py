"""`ray job submit`, through scripts/submit.sh, on a cluster of a head and a second node."""

import json
import re
import sys

import pytest

from tests.e2e.cluster import start_cluster
from tests.e2e.installing import make_environment
from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TINY_RUN, write_inputs
from tests.e2e.probes.reward import grade
from tests.e2e.reference import assert_scored_by, model_after_update, planned_advantages, real, trained_advantages
from tests.tiny_model import make_tokenizer
from tests.verl_data import row

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")

TRUTHS = ("a", "bb", "ccc")
# No shell on the way may touch this.
TEMPLATE = "$HOME `id` it's ={answer}"


def prepare(folder):
    """A job has a folder of its own, so its paths are absolute."""
    write_inputs(folder, [row("mine", f"Say {truth}.", truth, index=0, split="train") for truth in TRUTHS])
    paths = {
        "actor_rollout_ref.model.path": "model",
        "data.train_files": "train.parquet",
        "data.val_files": "val.parquet",
        "trainer.rollout_data_dir": "rollouts",
    }
    return [
        "+orarl=cpu",
        *TINY_RUN,
        *(f"{key}='{folder / name}'" for key, name in paths.items()),
        "algorithm.adv_estimator=orarl",
        f'++algorithm.orarl.oracle.template="{TEMPLATE}"',
        "++algorithm.orarl.speed.skip_old_pass=false",  # its log-probs show the weights of both nodes
        CUSTOM_REWARD,
        KEEP_BARE,
        "data.train_batch_size=3",
        "actor_rollout_ref.rollout.n=4",
        "trainer.nnodes=2",
        "trainer.n_gpus_per_node=1",
    ]


def assert_trained_on_both_nodes(run):
    assert run.status == 0, run.log[-8000:]
    assert len(list(run.folder.glob("train-*.jsonl"))) == 2
    [first], [second] = run.calls("train", 1), run.calls("train", 2)
    oracles = {truth: TEMPLATE.replace("{answer}", truth) for truth in TRUTHS}
    trained = make_tokenizer().batch_decode([row["responses"] for row in real(first) if row["session"] == 4])
    assert sorted(trained) == [f"{text}<end>" for text in oracles.values()]
    scores = {truth: grade(text, truth) for truth, text in oracles.items()}
    expected = planned_advantages(run.rollouts(1), scores)
    assert trained_advantages(first) == pytest.approx(expected, abs=1e-5)
    assert_scored_by(model_after_update(first), real(second), "old_log_probs")


def test_with_the_plugin_on_the_nodes_and_then_with_nodes_that_differ(tmp_path, wheel):
    arguments, installed = prepare(tmp_path), make_environment(tmp_path / "installed", wheel)
    with start_cluster(tmp_path, installed, installed) as cluster:
        assert_trained_on_both_nodes(cluster.submit("--", *arguments))

        other = make_environment(tmp_path / "other", wheel)
        [metadata] = (tmp_path / "other").glob("lib/*/site-packages/orarl-*/METADATA")
        metadata.write_text(re.sub(r"(?m)^Version: .*", "Version: 0.0.1", metadata.read_text()))
        cluster.add_node(other)
        cluster.add_node(make_environment(tmp_path / "bare"))
        run = cluster.submit("--", *arguments)
    assert run.status != 0
    assert "OraRLError: The launcher has orarl" in run.log
    assert set(re.findall(r"(?m)^- Node .*\((\S+), id \w+\) has (no orarl|orarl \S+)", run.log)) == {
        ("127.0.0.4", "orarl 0.0.1"),
        ("127.0.0.5", "no orarl"),
    }
    assert "TaskRunner" not in run.log.partition("ray init kwargs")[2].partition("Traceback")[0]


@pytest.mark.slow
def test_with_the_wheel_and_a_recipe_shipped_in_the_runtime_environment(tmp_path, wheel):
    arguments, bare = prepare(tmp_path), make_environment(tmp_path / "bare")
    recipe = "--config-name", "gsm8k"
    with start_cluster(tmp_path, bare, bare) as cluster:
        run = cluster.submit("--", *arguments)
        assert run.status != 0
        assert re.search(r"Node [^{ ]+, which runs the launcher, has no orarl", run.log)
        as_a_file = "--runtime-env-json", json.dumps({"py_modules": [str(wheel)]})
        assert "prune: false" in cluster.submit(*as_a_file, "--", "+orarl=no_pruning", "--cfg", "job").log
        options = "--wheel", wheel
        overrides = LEGACY, "trainer.total_epochs=2", "trainer.test_freq=-1", "trainer.save_freq=-1"
        assert_trained_on_both_nodes(cluster.submit(*options, "--", *recipe, *arguments, *overrides))
