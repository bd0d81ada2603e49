"""The shared prompt and the response head in a bare transformers model, against each row alone."""

import functools
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from orarl.integrations.passes import architectures, response_head
from orarl.integrations.passes.attention import BranchingAttention
from orarl.integrations.passes.micro_batches import MicroBatcher, tokens_of_micro_batch
from orarl.integrations.passes.packing import TokenRow, pack
from orarl.integrations.passes.ragged import check_ragged_kernel, find_ragged_kernel
from orarl.integrations.passes.response_head import ResponseHead
from orarl.losses.softmax import token_log_probs
from tests.architectures import flat_gradient, make_architecture, make_groups, plain_logits, policy_gradient
from tests.conftest import DEVICES


def token_row(row, device="cpu"):
    prompt, response = (torch.tensor(row[name], device=device) for name in ("prompts", "responses"))
    positions = row.get("positions")
    if positions is not None:
        positions = torch.cat([torch.arange(positions.shape[1])[None], positions]).to(device)
    return TokenRow(prompt, response, positions, row.get("media"))


def shared_log_probs(model, rows):
    attention, head = BranchingAttention(model), ResponseHead(model)
    packed = pack([token_row(row, model.device) for row in rows])
    tokens = torch.tensor([token for row in rows for token in row["responses"]], device=model.device)
    names = {name for media in packed.media for name in media}
    media = {name: torch.cat([each[name] for each in packed.media if name in each]).to(model.device) for name in names}
    attention.branches = packed.branches
    head.ask(packed.places, lambda logits, part: {"": token_log_probs(logits[None], tokens[None, part])[0][0]})
    return head.answer(model(packed.input_ids, position_ids=packed.position_ids, use_cache=False, **media).logits)[""]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(response_head, "CHUNK_ELEMENTS", {"cpu": 2000, "gpu": 2000})
    monkeypatch.setattr("orarl.integrations.passes.attention._MASK_ROWS", 2)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", architectures.SHARING_TYPES)
def test_each_listed_architecture_has_the_gradient_of_its_rows_alone(kind, device):
    model = make_architecture(kind)
    rows = make_groups(model)
    assert architectures.why_not_shared(model.config) is None
    expected = policy_gradient(model, rows)
    model.zero_grad()
    model.to(device).train().gradient_checkpointing_enable({"use_reentrant": False})
    advantages = torch.tensor([value for row in rows for value in row["advantages"]], device=device)
    (-(shared_log_probs(model, rows) * advantages).mean()).backward()
    assert (flat_gradient(model).cpu() - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", [*architectures.PLAIN_HEAD_TYPES[len(architectures.SHARING_TYPES) :], "gemma2"])
def test_the_head_gives_the_model_s_own_logits_with_or_without_chunks(kind):
    model = make_architecture(kind, **{"final_logit_softcapping": 0.5} if kind == "gemma2" else {})
    row = make_groups(model)[-1]
    expected, head, sizes = plain_logits(model, row), ResponseHead(model), []
    tokens = token_row(row)

    def read(logits, part):
        sizes.append(len(logits))
        return {"first": logits[:, 0], "last": logits[:, -1]}

    head.ask(torch.arange(len(expected)).repeat(20) + len(row["prompts"]) - 1, read)
    positions = None if tokens.positions is None else tokens.positions[:, None]
    values = head.answer(model(tokens.tokens[None], position_ids=positions, **row.get("media", {})).logits)
    torch.testing.assert_close(torch.stack(list(values.values()), 1), expected[:, [0, -1]].repeat(20, 1))
    assert (len(sizes) > 1) == (kind != "gemma2")


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("qwen3_next", {}, "not proven exact for qwen3_next"),
        ("mistral", {"sliding_window": 8}, "sliding windows"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding windows"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
        ("qwen3_vl", {"attention_dropout": 0.1}, "attention_dropout=0.1"),
    ],
)
def test_what_is_not_exact_has_its_reason(kind, changes, reason):
    assert reason in architectures.why_not_shared(make_architecture(kind, **changes).config)


def test_a_long_prompt_is_computed_once_and_no_tensor_is_square_in_it():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for tensor in result if isinstance(result, tuple | list) else [result]:
                self.elements = max(self.elements, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
            return result

    rows = [{"prompts": [5] * 2000, "responses": [token] * 9} for token in (6, 7, 8, 9)]
    assert pack([token_row(row) for row in rows]).input_ids.shape == (1, 2000 + 4 * 8)
    model = make_architecture("llama")
    with Largest() as largest:
        shared_log_probs(model, rows).sum().backward()
    assert 2000 < largest.elements < 2000 * 100


def ragged_kernel(
    query, key, value, queries, keys, most_queries, most_keys, *, scale, window_size, enable_gqa, last=True
):
    """What FlashAttention documents."""
    assert (queries.diff().max(), keys.diff().max(), window_size) == (most_queries, most_keys, (-1, 0))
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(queries.tolist()), itertools.pairwise(keys.tolist()), strict=True):
        mask = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c - b + a) * last)
        states = (each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d]))
        outputs.append(scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


def test_one_ragged_call_is_the_same_attention_and_a_kernel_that_aligns_otherwise_is_caught():
    check_ragged_kernel(ragged_kernel, torch.device("cpu"), torch.bfloat16, 16)
    older = lambda *a, **k: ragged_kernel(*a, **k, enable_gqa=False)  # noqa: E731
    check_ragged_kernel(older, torch.device("cpu"), torch.float32, 16)
    with pytest.raises(AssertionError, match="off by"):
        check_ragged_kernel(functools.partial(ragged_kernel, last=False), torch.device("cpu"), torch.float32, 16)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_takes_the_ragged_kernel_in_bfloat16(device):
    model = make_architecture("qwen3")
    rows = make_groups(model)
    expected = torch.cat(
        [plain_logits(model, r).log_softmax(-1)[range(len(r["responses"])), r["responses"]] for r in rows]
    )
    assert find_ragged_kernel(torch.device(device, 0), torch.bfloat16, 16) is not None
    torch.testing.assert_close(
        shared_log_probs(model.to(device, torch.bfloat16), rows).cpu(), expected, atol=0.1, rtol=0
    )


def plain_rows(shapes):
    return [TokenRow(torch.full((prompt,), 5), torch.full((response,), token)) for prompt, response, token in shapes]


@given(
    st.lists(st.tuples(st.sampled_from([1, 7, 40]), st.integers(0, 20), st.integers(6, 7)), min_size=1, max_size=20),
    st.integers(1, 6),
    st.integers(0, 20),
)
def test_micro_batches_hold_each_row_once_within_the_budget_in_any_number(shapes, size, more):
    rows = plain_rows(shapes)
    batcher = MicroBatcher(rows, budget := tokens_of_micro_batch(rows, size), spare=0)
    batches = batcher.spread(count := min(len(batcher.batches) + more, len(rows)))
    assert (len(batches), sorted(itertools.chain(*batches))) == (count, list(range(len(rows))))
    assert all(batches)
    assert max(pack([rows[n] for n in batch]).input_ids.numel() for batch in batches) <= budget


def test_groups_are_packed_whole_and_one_of_short_answers_fits_where_one_row_did():
    rows = plain_rows((prompt, 4, token) for token in (6, 7, 8, 9) for prompt in (256, 255, 254, 253))
    assert [len(batch) for batch in MicroBatcher(rows, tokens_of_micro_batch(rows, 1), 0.1).batches] == [4] * 4
    batcher = MicroBatcher(rows, tokens_of_micro_batch(rows, 4), 0.1)
    assert [len(batch) for batch in batcher.batches] == [12, 4]
    assert [len({row % 4 for row in batch}) for batch in batcher.spread(4)] == [1] * 4
