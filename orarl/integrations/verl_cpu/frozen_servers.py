"""The servers of the models that verl starts beside the policy: a teacher and a reward model."""

from typing import Any

import ray
import torch
from aiohttp import web
from transformers import AutoModelForSequenceClassification
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.net_utils import is_valid_ipv6_address
from verl.workers.rollout.replica import TokenOutput

from orarl.errors import OraRLError
from orarl.integrations.verl_cpu.server import MediaReader, load_model
from orarl.models.loading import load_whole


class TeacherServer:
    def __init__(self, config: Any) -> None:
        config.override_config = {"attn_implementation": "sdpa"}
        model_config = omega_conf_to_dataclass(config)
        self._model, self._media = load_model(model_config), MediaReader(model_config.processor)

    @torch.inference_mode()
    def generate(self, request_id: str, prompt_ids: list[int], sampling_params: Any, **media: Any) -> TokenOutput:
        """Return what verl's vLLM server does: for each position, the next token or the k likeliest, with log-probs."""
        seen = self._media.read(prompt_ids, *map(media.get, ("image_data", "video_data", "mm_processor_kwargs")))
        inputs = {} if seen is None else {"position_ids": seen.positions[:, None], **seen.inputs}
        tokens = torch.tensor(prompt_ids if seen is None else seen.prompt)
        every = self._model(tokens[None], use_cache=False, **inputs).logits[0].log_softmax(-1)
        count = sampling_params["prompt_logprobs"]
        ids = every.topk(count).indices if count else tokens.roll(-1)[:, None]  # verl never reads the last position.
        fields = {"prompt_ids": ids.tolist(), "prompt_logprobs": every.gather(1, ids).tolist()}
        return TokenOutput(token_ids=[], stop_reason="completed", extra_fields=fields)


class RewardServer:
    """Answers vLLM's `/classify`, which verl's reward workers call."""

    def __init__(self, model_config: Any) -> None:
        self._tokenizer, kind = model_config.tokenizer, model_config.architectures[0]
        if not kind.endswith("ForSequenceClassification"):
            raise OraRLError(f"The CPU back end serves only reward models that classify, and not a {kind}. Use a GPU.")
        self._model = load_whole(
            AutoModelForSequenceClassification,
            model_config.local_path,
            dtype=torch.float32,
            trust_remote_code=model_config.trust_remote_code,
        )

    async def start(self) -> str:
        """Listen on the address that Ray has for this node, as verl's own servers do. Return it with the port."""
        application, host = web.Application(), ray.util.get_node_ip_address().strip("[]")
        application.router.add_post("/classify", self._classify)
        self._runner = web.AppRunner(application, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, 0).start()
        port = self._runner.addresses[0][1]
        return f"[{host}]:{port}" if is_valid_ipv6_address(host) else f"{host}:{port}"

    async def _classify(self, request: web.Request) -> web.Response:
        body = await request.json()
        with torch.inference_mode():
            logits = self._model(torch.tensor([self._tokenizer.encode(body["input"])])).logits[0]
        if body.get("use_activation", True):
            logits = logits.softmax(-1) if len(logits) > 1 else logits.sigmoid()
        return web.json_response({"data": [{"index": 0, "probs": logits.tolist(), "num_classes": len(logits)}]})
