"""The GPU kit's last part: real launches of verl with vLLM on one GPU, on text and on video, beside GRPO.

The models have random weights, so nothing is downloaded. With --tiny, the same commands are rehearsed on the CPU.
"""

import argparse
import json
import os
import random
import string
import sys
import tempfile
import zlib
from pathlib import Path
from statistics import median

import pandas
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from orarl.errors import OraRLError
from orarl.integrations.launch.local_run import quote, read_json_lines, run_verl
from tests.qwen_like import make_config, make_processor, make_tokenizer
from tests.tiny_vision import write_video

# The shapes of Qwen3-0.6B and Qwen3.5-0.8B, with the sizes of a step. The first step only warms up.
FULL = {"vocabulary": 151936, "width": 1024, "layers": 24, "prompts": 8, "text": 2048, "pixels": 448, "steps": 3}
TINY = {"vocabulary": 320, "width": 32, "layers": 4, "prompts": 2, "text": 32, "pixels": 64, "steps": 2}
RESPONSE, SECONDS = 16, 8
MOST_DIFFERENT = 0.03  # of a token's probability in the sampler and the actor; sound runs on an H200 had up to 0.007
PLAIN_PASSES = "++algorithm.orarl.speed={skip_old_pass:false,response_logits:false,shared_prompt:false}"
GRPO = {  # Stock verl would sample from a corrupted video prompt, so that baseline has the plugin's requests.
    "text": ["algorithm.adv_estimator=grpo"],
    "video": ["algorithm.adv_estimator=grpo", PLAIN_PASSES],
}
OURS = ["algorithm.adv_estimator=orarl", "++algorithm.orarl.oracle.bare=always"]


def compute_score(solution_str, ground_truth, **_):
    return 1.0 if solution_str == ground_truth else zlib.crc32(solution_str.encode()) / 2**33


def save_model(folder, kind, sizes):
    tokenizer, width = make_tokenizer(sizes["vocabulary"]), sizes["width"]
    text = {"vocab_size": len(tokenizer), "hidden_size": width, "intermediate_size": 3 * width}
    text |= {"num_hidden_layers": sizes["layers"], "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    if kind == "text":
        heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": width // 8}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **text, **heads), dtype=torch.bfloat16)
        tokenizer.save_pretrained(folder)
    else:
        text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
        text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
        text |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), width // 8)
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
        text["rope_parameters"] |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
        tower = {"depth": sizes["layers"] // 2, "hidden_size": 768, "num_heads": 12, "intermediate_size": 3 * width}
        parts = {"text_config": text, "vision_config": tower | {"out_hidden_size": width}, "tie_word_embeddings": True}
        config = make_config("qwen3_5", tokenizer, **parts)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        make_processor("qwen3_5", tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)


def write_inputs(folder, kind, sizes):
    """Return the overrides that both methods have."""
    save_model(folder, kind, sizes)
    rows, draw = [], random.Random(0)
    for number in range(sizes["prompts"] * sizes["steps"]):
        question, answer = ("".join(draw.choices(string.ascii_letters, k=k)) for k in (sizes["text"], RESPONSE - 1))
        rows.append({"data_source": kind, "reward_model": {"ground_truth": answer}})
        if kind == "video":
            video = write_video(folder / f"{number}.mp4", SECONDS, sizes["pixels"], sizes["pixels"], seed=number)
            rows[-1]["videos"] = [{"video": str(video), "min_pixels": 32 * 32, "max_pixels": sizes["pixels"] ** 2}]
        rows[-1]["prompt"] = [{"role": "user", "content": question if kind == "text" else "Watch: <video> When?"}]
    pandas.DataFrame(rows).to_parquet(folder / "train.parquet")
    settings = {
        "data.train_files": quote(folder / "train.parquet"),
        "data.val_files": "${data.train_files}",
        "data.train_batch_size": sizes["prompts"],
        "data.max_prompt_length": sizes["text"] + 256,
        "data.max_response_length": RESPONSE,
        "reward.custom_reward_function.path": quote(Path(__file__).resolve()),
        "actor_rollout_ref.model.path": quote(folder),
        "actor_rollout_ref.rollout.name": "vllm",
        "actor_rollout_ref.rollout.n": 8,
        "actor_rollout_ref.rollout.tensor_model_parallel_size": 1,
        "actor_rollout_ref.rollout.max_model_len": 4096,
        "actor_rollout_ref.rollout.ignore_eos": True,
        "actor_rollout_ref.rollout.agent.num_workers": 1,
        "actor_rollout_ref.actor.ppo_mini_batch_size": sizes["prompts"],
        "actor_rollout_ref.actor.use_dynamic_bsz": True,
        "reward.num_workers": 1,
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": sizes["steps"],
        "trainer.val_before_train": False,
        "trainer.logger": "[file]",
        "hydra.run.dir": quote(folder),
    }
    return [f"{key}={value}" for key, value in settings.items()]


def launch(folder, name, overrides, steps):
    """Return the first step's metrics, the median time of the later steps, and their peak memory in GiB."""
    run_verl(overrides, folder / f"{name}.log", folder / f"{name}.jsonl", steps)
    first, *later = (line["data"] for line in read_json_lines(folder / f"{name}.jsonl"))
    peak = later[-1]["actor/perf/max_memory_allocated_gb"]
    return first, median(step["timing_s/step"] for step in later), peak


def compare(kind, sizes, presets):
    """Return a line for the kit's table, and whether the sampler agreed with the actor."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        common = [*presets, *write_inputs(folder, kind, sizes)]
        try:
            first, seconds, peak = launch(folder, "orarl", [*OURS, *common], sizes["steps"])
            _, grpo_seconds, grpo_peak = launch(folder, "grpo", [*GRPO[kind], *common], sizes["steps"])
        except OraRLError as error:
            for log in folder.glob("*.log"):
                print(f"The end of {log.name}:\n{log.read_text(errors='replace')[-6000:]}", file=sys.stderr)
            return f"FAILED: {str(error).splitlines()[0]}", False
    difference = first["training/rollout_probs_diff_mean"]
    is_sound = "guards/sampler_gap" in first and difference <= MOST_DIFFERENT
    agreement = f"the sampler {'agrees' if is_sound else 'DISAGREES'} with the actor, within {difference:.1g}"
    step = f"a step takes {seconds:.1f} s and {peak:.1f} GiB, and GRPO's {grpo_seconds:.1f} s and {grpo_peak:.1f} GiB"
    return f"{agreement}; {step}", is_sound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--save", type=Path, required=True, help="the file for the results, as JSON")
    options = parser.parse_args()
    os.environ["HF_DATASETS_CACHE"] = str(options.save.parent)
    sizes, presets = (TINY, ["+orarl=rehearsal"]) if options.tiny else (FULL, [])
    options.save.write_text(json.dumps({f"A launch on {kind}": compare(kind, sizes, presets) for kind in GRPO}))


if __name__ == "__main__":
    main()
