from collections import Counter

import pytest
import torch

from orarl.models.cpu.generation import Request, Response, Sampler, Sampling, sample
from tests.architectures import make_architecture
from tests.tiny_model import make_model, response_log_probs

MODEL = make_model()
PROMPTS = [(5, 6, 7, 8, 9), (10,), (5, 6, 7, 8, 9), (11, 12)]
REQUESTS = [Request(prompt, max_tokens=6 + 3 * seed, seed=seed) for seed, prompt in enumerate(PROMPTS)]


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_is_what_transformers_generates(penalty):
    responses = sample(MODEL, REQUESTS, Sampling(temperature=0, repetition_penalty=penalty))
    for request, response in zip(REQUESTS, responses, strict=True):
        options = {"max_new_tokens": request.max_tokens, "repetition_penalty": penalty, "eos_token_id": None}
        [expected] = MODEL.generate(torch.tensor([request.prompt_ids]), do_sample=False, **options).tolist()
        assert [*request.prompt_ids, *response.token_ids] == expected


@pytest.mark.parametrize("raw", [False, True])
def test_a_batch_gives_each_request_what_it_would_get_alone(raw):
    settings = Sampling(temperature=0.7, stop_ids=frozenset(range(20, 35)), raw_logprobs=raw)
    responses = sample(MODEL, REQUESTS, settings)
    assert len({len(response.token_ids) for response in responses}) > 1
    for request, response in zip(REQUESTS, responses, strict=True):
        assert response.token_ids == sample(MODEL, [request], settings)[0].token_ids
        assert settings.stop_ids.isdisjoint(response.token_ids[:-1])
        assert response.token_ids[-1] in settings.stop_ids or len(response.token_ids) == request.max_tokens
        expected = response_log_probs(MODEL, request.prompt_ids, response.token_ids, 1.0 if raw else 0.7)
        assert response.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1.0), (3, 1.0), (-1, 0.5), (10, 0.8)])
def test_tokens_follow_the_requested_distribution(top_k, top_p):
    probabilities, tokens = (MODEL(torch.tensor([PROMPTS[0]])).logits[0, -1] / 0.3).softmax(-1).sort(descending=True)
    probabilities = probabilities[:top_k] if top_k > 0 else probabilities
    probabilities = probabilities[probabilities.cumsum(0) - probabilities < top_p * probabilities.sum()]
    expected = dict(zip(tokens.tolist(), (probabilities / probabilities.sum()).tolist(), strict=False))

    responses = sample(MODEL, [Request(PROMPTS[0], 1, seed) for seed in range(4000)], Sampling(0.3, top_k, top_p))
    counts = Counter(response.token_ids[0] for response in responses)
    assert counts.keys() <= expected.keys()
    assert {token: counts[token] / 4000 for token in expected} == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mistral", {"sliding_window": 3}), ("qwen3_next", {})])
def test_requests_join_a_running_batch_and_each_prompt_is_read_once(kind, changes):
    model, read = make_architecture(kind, **changes), []
    requests = [*REQUESTS, Request(PROMPTS[0], 4, seed=9)]
    alone = [sample(model, [request], Sampling())[0] for request in requests]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape))
    sampler, responses = Sampler(model, most_rows=3), [Response(request, Sampling()) for request in requests]
    arriving = list(responses)
    while arriving or sampler.waiting or sampler.running:
        sampler.waiting += [arriving.pop(0)] if arriving else []
        sampler.advance()
    assert [length for _, length in read if length > 1] == [5, 2]
    for response, expected in zip(responses, alone, strict=True):
        assert response.token_ids == expected.token_ids
        plain = response_log_probs(model, response.request.prompt_ids, response.token_ids)
        assert response.log_probs == pytest.approx(plain.tolist(), abs=1e-4)
    assert max(rows for rows, _ in read) == 3 or kind == "mistral"


def test_diverged_weights_are_an_error():
    model = make_model()
    torch.nn.init.constant_(model.model.norm.weight, float("nan"))
    with pytest.raises(FloatingPointError, match="learning rate"):
        sample(model, REQUESTS, Sampling())
