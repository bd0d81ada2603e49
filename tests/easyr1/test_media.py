"""A file of records in the published fork's format, with images, videos and text, as it is."""

import json

import pyarrow.parquet
import pytest
import torch
import transformers

from orarl import compute_score, oracle_text
from tests import tiny_vision
from tests.annotated import RECORDS, write_media
from tests.easyr1.launching import SPIED, TEMPERATURE, train
from tests.tiny_model import END, make_tokenizer

PIXELS = 56 * 56, 84 * 84
RESPONSES = ["<answer>1 to 2</answer>", "<answer>B</answer>", "no", "<answer>3</answer>"]
tokenizer = make_tokenizer()
tokenizer.add_special_tokens({"additional_special_tokens": list(tiny_vision.TOKENS)})


def make_processor():
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>", "chat_template": tiny_vision.TEMPLATE}
    qwens = transformers.Qwen2TokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **special)
    readers = transformers.Qwen2VLImageProcessor(), qwens, transformers.Qwen2VLVideoProcessor(min_pixels=PIXELS[0])
    return transformers.Qwen2_5_VLProcessor(*readers, chat_template=tiny_vision.TEMPLATE)


def make_model():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.1}
    text = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"vocab_size": len(tokenizer), "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}}
    vision = sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "fullatt_block_indexes": [0]}
    names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(list(tiny_vision.TOKENS)), strict=True))
    ends = {"eos_token_id": END, "pad_token_id": 0, "bos_token_id": None}
    torch.manual_seed(0)
    return transformers.Qwen2_5_VLForConditionalGeneration(transformers.Qwen2_5_VLConfig(text | ends, vision, **ids))


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def run(tmp_path_factory, request):
    """A row without media needs `padding_free` on several ranks, so there the records are the first six."""
    records, ranks = RECORDS if request.param == 1 else RECORDS[:6], f"trainer.n_gpus_per_node={request.param}"
    write_media(folder := tmp_path_factory.mktemp("media"))
    make_model().save_pretrained(folder / "model")
    make_processor().save_pretrained(folder / "model")
    sizes = "data.max_prompt_length=768", "data.max_response_length=192", "worker.rollout.n=4"
    sizes += f"data.min_pixels={PIXELS[0]}", f"data.max_pixels={PIXELS[1]}"
    ours = "algorithm.adv_estimator=orarl", "worker.reward.reward_function=orarl"
    ours += "algorithm.orarl.teacher.path=model", "algorithm.orarl.opd.weight=0.01"
    # With EasyR1's default KL penalty, the passes take five rows of each prompt and the update four.
    return train(folder, records, *SPIED, *sizes, *ours, ranks, script={"": RESPONSES})


@pytest.fixture(scope="module")
def prepared(run):
    rows = pyarrow.parquet.read_table(run.folder / "run/orarl_data/train.parquet").to_pylist()
    return [row | json.loads(row["annotation"]) for row in rows]


def test_every_family_trains_on_its_oracle(run, prepared):
    [rows] = run.updates()
    trained = set(tokenizer.batch_decode([row["response"] for row in rows], skip_special_tokens=True))
    assert trained >= {oracle_text(row["task"], row["ground_truth"], row["extra_info"]) for row in prepared}
    assert (len(rows), run.steps[1]["orarl/oracle_score_min"]) == (4 * len(prepared), 1)


def test_the_reward_metrics_hold_no_oracle(run, prepared):
    for row in prepared:
        scores = [
            compute_score(row["task"], text, row["ground_truth"], row["extra_info"])["score"] for text in RESPONSES
        ]
        assert run.steps[1][f"reward/{row['task']}"] == pytest.approx(sum(scores) / 4)
    assert 0 < run.steps[1]["reward/overall"] < 0.25


def test_each_row_trains_with_its_own_media_and_positions(run, prepared):
    """The teacher is the student, so with the same media it adds nothing."""
    from qwen_vl_utils import vision_process
    from verl.utils.dataset import process_image, process_video

    from orarl.models.media import prefer_pyav

    prefer_pyav(vision_process)
    processor = transformers.AutoProcessor.from_pretrained(run.folder / "model", use_fast=True)  # as EasyR1 loads it
    model, [rows], terms = make_model(), run.updates(), []
    for row in rows:
        [source] = [each for each in prepared if each["extra_info"]["question"][-6:] in tokenizer.decode(row["prompt"])]
        images = [process_image(path, *PIXELS) for path in source["images"]] or None
        videos = [process_video(path, *PIXELS, 2.0) for path in source["videos"]] or None
        media = processor.image_processor(images=images, videos=videos, return_tensors="pt") if images or videos else {}
        tokens, positions = torch.tensor([row["prompt"] + row["response"]]), torch.tensor(row["positions"])
        assert (positions[:, -len(row["response"]) - 1 :].diff() == 1).all()
        logits = model(tokens, position_ids=positions[1:, None], **media).logits[0, len(row["prompt"]) - 1 : -1]
        terms.append(-row["advantage"] * (logits / TEMPERATURE).log_softmax(-1)[range(len(logits)), row["response"]])
    torch.cat(terms).mean().backward()
    expected, [gradient] = torch.cat([weight.grad.flatten() for weight in model.parameters()]), run.gradients()
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert run.steps[1]["opd/advantage_std"] < 1e-5
