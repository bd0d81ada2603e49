"""The shared prompt and the response head in a bare transformers model, against each row alone."""

import pytest
import torch
from shared_pass import SharedPass
from torch.utils._python_dispatch import TorchDispatchMode

from orarl.models.passes import architectures, response_head
from orarl.models.passes.packing import pack
from orarl.models.passes.response_head import ResponseHead
from tests.architectures import flat_gradient, make_architecture, make_groups, plain_logits, policy_gradient
from tests.conftest import DEVICES
from tests.token_rows import token_row

WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
WITH_WINDOWS = [(kind, WINDOW) for kind in architectures.WINDOWED_TYPES if kind.startswith(("mistral", "qwen"))]


def shared_log_probs(model, rows):
    return SharedPass(model).log_probs(model, [token_row(row, model.device) for row in rows])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(response_head, "CHUNK_ELEMENTS", {"cpu": 2000, "gpu": 2000})
    monkeypatch.setattr("orarl.models.passes.attention._MASK_ROWS", 2)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "changes"), [(kind, {}) for kind in architectures.SHARING_TYPES] + WITH_WINDOWS)
def test_each_listed_architecture_has_the_gradient_of_its_rows_alone(kind, changes, device):
    model = make_architecture(kind, **changes)
    assert architectures.find_window(model.config) or not changes
    rows = make_groups(model)
    assert architectures.why_not_shared(model.config) is None
    expected = policy_gradient(model, rows)
    model.zero_grad()
    model.to(device).train().gradient_checkpointing_enable({"use_reentrant": False})
    advantages = torch.tensor([value for row in rows for value in row["advantages"]], device=device)
    (-(shared_log_probs(model, rows) * advantages).mean()).backward()
    assert (flat_gradient(model).cpu() - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3_text", "gemma2"])
def test_the_head_gives_the_model_s_own_logits_with_or_without_chunks(kind):
    model = make_architecture(kind, **{"final_logit_softcapping": 0.5} if "gemma" in kind else {})
    row = make_groups(model)[-1]
    expected, head, sizes = plain_logits(model, row), ResponseHead(model), []
    tokens = token_row(row)

    def read(logits, part):
        sizes.append(len(logits))
        return {"first": logits[:, 0], "last": logits[:, -1]}

    head.ask(torch.arange(len(expected)).repeat(40) + len(row["prompts"]) - 1, read)
    positions = None if tokens.positions is None else tokens.positions[:, None]
    values = head.answer(model(tokens.tokens[None], position_ids=positions, **row.get("media", {})).logits)
    torch.testing.assert_close(torch.stack(list(values.values()), 1), expected[:, [0, -1]].repeat(40, 1))
    assert (len(sizes) > 1) == ("gemma" not in kind)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gemma2", {}, "not proven exact for gemma2"),
        ("qwen2_moe", WINDOW, "sliding windows of qwen2_moe"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "looks ahead"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
        ("qwen3_vl", {"attention_dropout": 0.1}, "attention_dropout=0.1"),
    ],
)
def test_what_is_not_exact_has_its_reason(kind, changes, reason):
    assert reason in architectures.why_not_shared(make_architecture(kind, **changes).config)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_long_prompt_is_computed_once_and_no_tensor_is_square_in_it(kind):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for tensor in result if isinstance(result, tuple | list) else [result]:
                self.elements = max(self.elements, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
            return result

    rows = [{"prompts": [5] * 2000, "responses": [token] * 9} for token in (6, 7, 8, 9)]
    assert pack([token_row(row) for row in rows]).input_ids.shape == (1, 2000 + 4 * 8)
    model = make_architecture(kind)
    shared_log_probs(make_architecture(kind), rows)  # so that the one-time check of the kernel is not counted
    with Largest() as largest:
        shared_log_probs(model, rows).sum().backward()
    assert 2000 < largest.elements < 2000 * 200
