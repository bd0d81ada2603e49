"""Records of every task, prepared and trained on a Qwen3.5 or a Qwen3-VL, against the model run on each row alone."""

import functools
import os
import re
from collections import Counter

import pytest
import torch
from qwen_vl_utils import vision_process

from orarl.cli.main import main
from orarl.models.media import read_video
from orarl.tasks import registry
from tests.annotated import RECORDS, TEXT_TASKS, write_media, write_records
from tests.e2e.launching import KEEP_BARE, LEGACY, PROBES, TEMPERATURE, TINY_RUN, V1, probe_variables, run_verl
from tests.e2e.probes import shouting
from tests.e2e.reference import real
from tests.tiny_vision import IMAGE, VIDEO, make_model, make_processor, save_model, write_video
from tests.whole_batch import assert_same_gradient

N, ACTOR = 5, "actor_rollout_ref.actor"
CLIP = {"task": "temporal", "problem": "a clip", "answer": [0, 1], "video": "8.mp4", "video_start": 6, "video_end": 8}
ALL = [*RECORDS, CLIP, {"task": "shout", "problem": "<image> hi", "answer": "hi", "image": "1.png"}]
HINT, OPD = " It is {annotation}.", 0.5
SELF_TEACHING = (
    "++algorithm.orarl.teacher.path=model",
    f'++algorithm.orarl.teacher.template="{{prompt}}{HINT}"',
    f"++algorithm.orarl.opd.weight={OPD}",
)
CASES = {
    "v1-frozen": (V1, f"{ACTOR}.freeze_vision_tower=true", f"{ACTOR}.ppo_micro_batch_size_per_gpu=6"),
    "legacy": (LEGACY, f"{ACTOR}.ppo_micro_batch_size_per_gpu=4", *SELF_TEACHING),
    "v1-ranks": (V1, "trainer.n_gpus_per_node=2", f"{ACTOR}.use_kl_loss=true"),
    "legacy-frozen-ranks": (
        LEGACY,
        f"{ACTOR}.freeze_vision_tower=true",
        "trainer.n_gpus_per_node=2",
        "actor_rollout_ref.rollout.agent.num_workers=3",
    ),
}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * ("ranks" in name)) for name in CASES]
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def kind(case):
    return "qwen3_vl" if case == "legacy-frozen-ranks" else "qwen3_5"


@pytest.fixture(scope="module")
def run(case, kind, tmp_path_factory):
    """The user's task comes through an entry point, and in one case from a launcher script."""
    folder = tmp_path_factory.mktemp(case)
    save_model(folder / "model", kind)
    write_media(folder)
    write_video(folder / "8.mp4", seconds=9, seed=8)
    shouting.register()
    try:
        assert (
            main(["data", "prepare", str(write_records(folder / "all.jsonl", ALL)), "--out", f"{folder}/train.parquet"])
            == 0
        )
    finally:
        del registry.TASKS["shout"]
    options = {"PYTHONPATH": os.pathsep.join([probe_variables(folder)["PYTHONPATH"], str(folder / "site")])}
    if case == "legacy":
        options["program"] = [PROBES / "shouting.py"]
    else:
        (package := folder / "site/shouting-1.dist-info").mkdir(parents=True)
        (package / "METADATA").write_text("Name: shouting\nVersion: 1\n")
        (package / "entry_points.txt").write_text("[orarl.tasks]\nshout = shouting:register\n")
    overrides = (
        "algorithm.adv_estimator=orarl",
        KEEP_BARE,  # The user's task rewards random rollouts, which are far longer than its oracle.
        "actor_rollout_ref.model.external_lib=media_spy",
        f"actor_rollout_ref.rollout.n={N}",
        f"data.train_batch_size={len(ALL)}",
        "data.val_files=train.parquet",
        "++data.apply_chat_template_kwargs.enable_thinking=false",
        "data.max_prompt_length=576",
        "data.max_response_length=160",
        *["trainer.test_freq=2"] * ("ranks" in case),
    )
    run = run_verl(folder, "+orarl=[cpu,tasks]", *TINY_RUN, *overrides, *CASES[case], **options)
    assert run.status == 0, run.log[-8000:]
    return run


@pytest.fixture(scope="module")
def prompts(run, kind):
    """By each prompt's tokens, a function that returns the processor's output for it, with any hint added."""
    from verl.utils.dataset.rl_dataset import RLHFDataset

    processor, made = make_processor(kind), {}
    settings = {"filter_overlong_prompts": False, "cache_dir": str(run.folder)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vision_process.VIDEO_READER_BACKENDS, vision_process.get_video_reader_backend(), read_video)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", run.folder)
        dataset = RLHFDataset(str(run.folder / "train.parquet"), processor.tokenizer, settings, processor)
        for messages in (dataset[number]["raw_prompt"] for number in range(len(ALL))):
            images, videos = vision_process.process_vision_info(messages, False, True, 16)
            frames, metadata = map(list, zip(*videos, strict=True)) if videos else (None, None)
            text = processor.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
            options = {"video_metadata": metadata, "do_sample_frames": False, "return_tensors": "pt"}
            process = functools.partial(with_hint, processor, text, images=images, videos=frames, **options)
            made[tuple(process("")["input_ids"][0].tolist())] = process
    return made


def with_hint(processor, text, hint, **media):
    question, end, rest = text.rpartition(processor.tokenizer.eos_token)
    return dict(processor(text=[question + hint + end + rest], **media))


def log_probs(model, prompts, row, banned=(), hint="", temperature=TEMPERATURE):
    """The model works out the positions by itself."""
    inputs, response = prompts[tuple(row["prompts"])](hint), torch.tensor([row["responses"]])
    for name, more in (("input_ids", response), ("mm_token_type_ids", 0 * response), ("attention_mask", response >= 0)):
        inputs[name] = torch.cat([inputs[name], more], 1)
    model.model.rope_deltas = None
    logits = model(**inputs).logits[0, -len(row["responses"]) - 1 : -1] / temperature
    logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1).gather(1, response.T)[:, 0]


def test_every_task_s_oracle_scores_one_and_trains_beside_three_rollouts(run):
    for step in (1, 2):
        assert run.metrics(step)["orarl/oracle_score_min"] == 1
        assert "speed/computed_tokens" in run.metrics(step)  # The prompts are shared, and the self-check agreed.
        assert 0 < run.metrics(step)["training/rollout_probs_diff_max"] < 0.1 < run.metrics(step)["actor/entropy"]
        [rows] = run.calls("train", step)
        assert list(Counter(tuple(row["prompts"]) for row in real(rows)).values()) == [4] * len(ALL)
        assert sum(row["session"] == N for row in real(rows)) == len(ALL)


def test_a_clip_s_timestamps_count_from_its_start(run, kind):
    [rows] = run.calls("train", 1)
    texts = make_processor(kind).batch_decode([row["prompts"] for row in real(rows)])
    [text] = {text for text in texts if "a clip" in text}
    first, second = map(float, re.findall(r"<([0-9.]+) seconds>", text))
    assert 0 < first < 1 < second < 2


def test_the_sampler_and_the_reference_see_each_kept_row_s_own_media_and_positions(run, kind, prompts):
    model, [rows] = make_model(kind), run.calls("train", 1)
    banned = make_processor(kind).tokenizer.convert_tokens_to_ids([IMAGE, VIDEO])
    for row in real(rows):
        if "ref_log_prob" in row:
            assert row["ref_log_prob"] == pytest.approx(log_probs(model, prompts, row).tolist(), abs=1e-4)
        if row["session"] != N:
            assert row["rollout_log_probs"] == pytest.approx(log_probs(model, prompts, row, banned).tolist(), abs=1e-4)


def test_the_gradient_is_the_policy_s_and_spares_a_frozen_tower(case, kind, run, prompts):
    model, [rows] = make_model(kind), run.calls("train", 1)
    model.model.visual.requires_grad_("frozen" not in case)
    terms = [log_probs(model, prompts, row) * torch.tensor(row["advantages"]) for row in real(rows)]
    loss = -torch.cat(terms).mean()
    if case == "legacy":  # The teacher has the same weights, and reads the annotation after the media and the question.
        decode = functools.partial(make_processor(kind).tokenizer.decode, skip_special_tokens=True)
        oracles = {tuple(row["prompts"]): decode(row["responses"]) for row in real(rows) if row["session"] == N}
        terms = []
        for row in (row for row in real(rows) if row["session"] != N):
            hint, own = HINT.replace("{annotation}", oracles[tuple(row["prompts"])]), log_probs(model, prompts, row)
            terms.append((log_probs(model, prompts, row, hint=hint) - own).detach() * own)
        assert torch.cat(terms).abs().mean() > 0.1
        loss = loss - OPD * torch.cat(terms).mean()
    loss.backward()
    assert "frozen" in case or model.model.visual.patch_embed.proj.weight.grad.abs().max() > 0
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    assert_same_gradient(run.gradients(1)[0], expected)


def test_a_group_s_media_are_decoded_and_processed_once_and_not_copied(case, run):
    updates = run.read("train_batch.jsonl")
    assert all(
        update["copies"] <= update["contents"] + 1 < update["rows"] for update in updates
    )  # 1.png is there twice
    assert len(updates) == (4 if "ranks" in case else 2)
    if "ranks" not in case:  # those validate, on verl's own path
        decoded = Counter(map(os.path.basename, run.read("fetch_image.jsonl") + run.read("fetch_video.jsonl")))
        assert decoded == {path.name: 2 for path in run.folder.glob("?.*")} | {"1.png": 4}
        assert len(run.read("__call__.jsonl")) == 2 * len(ALL)
    else:
        validated = {name.split("/")[1] for name in run.metrics(2) if name.startswith("val-core")}
        assert validated >= registry.BUILT_IN.keys() - TEXT_TASKS


@pytest.mark.slow
def test_the_first_stage_imitates_each_oracle_with_its_own_media(run, case, kind, prompts, tmp_path):
    for name in ("model", "train.parquet"):
        (tmp_path / name).symlink_to(run.folder / name)
    (tmp_path / "site").symlink_to(run.folder / "site")
    settings = [word for word in CASES[case] if word not in SELF_TEACHING and "freeze" not in word]
    settings += [f"data.train_batch_size={len(ALL)}", "data.val_files=train.parquet", "trainer.total_training_steps=1"]
    settings += ["data.max_prompt_length=576", "data.max_response_length=160"]
    settings += ["++data.apply_chat_template_kwargs.enable_thinking=false"]
    site = {"PYTHONPATH": os.pathsep.join([probe_variables(tmp_path)["PYTHONPATH"], str(tmp_path / "site")])}
    options = {"program": [PROBES / "shouting.py"]} if case == "legacy" else site
    imitated = run_verl(tmp_path, "+orarl=[cpu,tasks,sft]", *TINY_RUN, *settings, **options)
    assert imitated.status == 0, imitated.log[-8000:]

    model, oracles = make_model(kind), [row for row in real(*run.calls("train", 1)) if row["session"] == N]
    assert len(oracles) == len(ALL) == imitated.metrics(1)["imitation/rows"]
    (-torch.cat([log_probs(model, prompts, row, temperature=1) for row in oracles]).mean()).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    assert_same_gradient(*imitated.gradients(), expected)
