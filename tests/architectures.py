"""A tiny random model of any architecture, and groups of ragged rows for it, with images where it reads them."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny_model import END, IMAGE, make_tokenizer

VIDEO = 2
_TEXT = {"vocab_size": len(make_tokenizer()), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.1}
_TEXT |= {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": END}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS |= {"shared_expert_intermediate_size": 16}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_RECURRENT |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_TOWER |= {"patch_size": 4, "initializer_range": 0.1}
_TOWERS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
    "qwen2_5_vl": {"window_size": 16, "fullatt_block_indexes": [1]},
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}),  # noqa: RUF024
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), {"num_position_embeddings": 4}),  # noqa: RUF024
}


def make_architecture(kind, is_tied=False, seed=0, **changes):
    text = _TEXT | (_EXPERTS if "moe" in kind or "next" in kind else {})
    text |= _RECURRENT if kind.startswith(("qwen3_5", "qwen3_next")) else {}
    text |= {"sliding_window": None} if kind == "mistral" else {}
    text |= {"sliding_window": 12, "attn_logit_softcapping": 1.0} if kind == "gemma2" else {}
    text |= _WINDOWS if kind.startswith(("gemma3", "gpt_oss")) else {}
    text |= {"num_local_experts": 4, "num_experts_per_tok": 2} if kind == "gpt_oss" else {}
    text |= changes | {"tie_word_embeddings": is_tied}
    if kind in _TOWERS:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
        text["rope_parameters"] |= {"partial_rotary_factor": 1.0} if kind.startswith("qwen3_5") else {}
        parts = {"text_config": text, "vision_config": _TOWER | _TOWERS[kind], "tie_word_embeddings": is_tied}
        config = AutoConfig.for_model(kind, **parts, image_token_id=IMAGE, video_token_id=VIDEO)
    elif kind == "gemma3":  # verl gives it text alone
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        parts = {"text_config": text, "vision_config": tower | {"image_size": 8, "patch_size": 4}}
        config = AutoConfig.for_model(kind, **parts, mm_tokens_per_image=4, tie_word_embeddings=is_tied)
    else:
        config = AutoConfig.for_model(kind, **text)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        loader = AutoModelForImageTextToText if kind in _TOWERS else AutoModelForCausalLM
        # SDPA leaves out Gemma 2's cap on the attention's scores.
        model = loader.from_config(config, attn_implementation="eager" if kind == "gemma2" else None).eval()
    return slow_the_fading(model)


def slow_the_fading(model):
    """A random recurrent state would fade within a token, and hide a fault in passing it on."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-3)
    return model


def make_groups(model):
    """Answers shorter and longer than their prompts, one twice, and one of a single token. Rows of groups alternate.

    For a model that reads images, the first two groups have the same tokens and other pixels, and the last a video.
    """
    random, rows = np.random.default_rng(0), []
    prompts = [random.integers(4, 90, length).tolist() for length in (30, 30, 1, 9)]
    for group, (prompt, lengths) in enumerate(
        zip(prompts, ((3, 7, 1, 4), (5, 2), (6, 9, 8), (14, 2, 11)), strict=True)
    ):
        extra, places = {}, torch.arange(len(prompt)).repeat(3, 1)
        if model.config.model_type in _TOWERS:
            extra = {"media": {}}
            if group != 2:
                token, names = (
                    (VIDEO, ("pixel_values_videos", "video")) if group == 3 else (IMAGE, ("pixel_values", "image"))
                )
                prompt = [7, *[token] * 4, *prompts[group // 3 * 3][5:]]
                pixels = torch.tensor(random.normal(size=(16, 3 * 2 * 4 * 4)), dtype=torch.float32)
                extra["media"] = {names[0]: pixels, f"{names[1]}_grid_thw": torch.tensor([[1, 4, 4]])}
                places[:, 1:5] = torch.tensor([[1, 1, 1, 1], [1, 1, 2, 2], [1, 2, 1, 2]])
                places[:, 5:] -= 2
        responses = [random.integers(4, 90, length).tolist() for length in lengths]
        for response in [*responses, *responses[:1] * (group == 0)]:
            row = {"group": group, "prompts": prompt, "responses": response, "response_mask": [1] * len(response)}
            row |= {"advantages": [float(np.float32(random.normal()))] * len(response), **extra}
            if extra:
                row["positions"] = torch.cat([places, places.max() + 1 + torch.arange(len(response)).repeat(3, 1)], 1)
            rows.append(row)
    return rows[::2] + rows[1::2]


def make_mixed_groups(model):
    """Those, with an oracle each, and a group of long answers whose prompt has a video and then an image."""
    rows, random = make_groups(model), np.random.default_rng(1)
    prompt, extra = [7, *[VIDEO] * 4, 8, *[IMAGE] * 4, 9], {}
    if "media" in rows[0]:
        media = {row["group"]: row["media"] for row in rows}
        extra = {"media": media[0] | media[3]}
    for length in (31, 24):
        row = {"group": 4, "prompts": prompt, "responses": random.integers(4, 90, length).tolist(), **extra}
        row |= {"response_mask": [1] * length, "advantages": [float(np.float32(random.normal()))] * length}
        rows.append(row | ({"positions": torch.arange(len(prompt) + length).repeat(3, 1)} if extra else {}))
    firsts = {row["group"]: row for row in reversed(rows)}
    return [row | {"is_oracle": row is firsts[row["group"]]} for row in rows]


def plain_logits(model, row):
    """Of its response, with the row alone in the model."""
    tokens, media = torch.tensor([row["prompts"] + row["responses"]]), row.get("media", {})
    positions = torch.arange(tokens.shape[1])[None]
    if model.config.model_type in _TOWERS:
        positions = torch.cat([positions, row.get("positions", positions.repeat(3, 1))])[:, None]
    return model(tokens, position_ids=positions, use_cache=False, **media).logits[0, len(row["prompts"]) - 1 : -1]


def plain_log_probs(model, row, temperature=1.0):
    return (plain_logits(model, row) / temperature).log_softmax(-1)[range(len(row["responses"])), row["responses"]]


def flat_gradient(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(0 * weight if weight.grad is None else weight.grad).detach().flatten() for weight in weights])


def policy_gradient(model, rows, temperature=1.0):
    model.zero_grad()
    terms = [plain_log_probs(model, row, temperature) * torch.tensor(row["advantages"]) for row in rows]
    (-torch.cat(terms).mean()).backward()
    return flat_gradient(model)
