"""Gets answers from an OpenAI-compatible server that the user names, with their reasoning back in think tags."""

import contextlib
import io
import json
import logging
import mimetypes
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from orarl.errors import OraRLError
from orarl.models.media import decode_media
from orarl.models.response_form import ResponseForm, ThinkBlock, find_final_answer
from orarl.models.server_client import ServerClient
from orarl.models.turns import ANY_CHAT
from orarl.rewards.reward_function import DaemonThreads
from orarl.samples.media import REMOTE, WHOLE_VIDEO, embed, read_entry
from orarl.tasks.formats import END_THINK, THINK, read_channels
from orarl.toolkit.generate.answers import Answer, Chat, Key, PromptRefused

logger = logging.getLogger(__name__)

_PATCH_SIZE = 16  # This is Qwen3-VL's. A server scales an image again if its model needs another size.
_ANSWER_SECONDS = 1800
_RETRIES = 4
_REFUSALS = (400, 413, 422)  # These statuses are about one request, and not about the server.
_BROKEN_OFF = ("abort", "error")  # values of `finish_reason`
_UNFINISHED = ("length", "content_filter", "repetition")
# A server fills in the sampling settings that a request leaves out from the model's generation config, so each request
# turns them off. OpenAI's protocol has only `top_p`. The first spelling of the others is that of vLLM, SGLang and
# llama.cpp, the second that of `transformers serve`, and the last is for a server that refuses both.
_PLAIN_SAMPLING: tuple[dict[str, Any], ...] = (
    {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    {"generation_config": json.dumps({"do_sample": True, "top_k": 0, "repetition_penalty": 1.0})},
    {},
)
_REASONING_FIELDS = ("reasoning", "reasoning_content")  # The second is vLLM's former name, which others still use.


def _join_reasoning(reasoning: str, content: str | None, block: ThinkBlock) -> str:
    """Return the response that a server's reasoning parser split in two.

    The parser drops both tags, and gives no content if the response ended inside the block.

        reasoning   content   the template   the response
        `2+2`       `4`       ABSENT         `<think>2+2</think>4`
        `2+2`       `4`       OPEN           `2+2</think>4`
        `2+`        None      ABSENT         `<think>2+`
    """
    opening = "" if block is ThinkBlock.OPEN else THINK
    ending = f"{END_THINK}{content}" if content else ""
    return f"{opening}{reasoning}{ending}"


def fit_reasoning(response: str, finished: bool, form: ResponseForm) -> str:
    """Rewrite a teacher's response for a student. It gets any <think> that the teacher's template wrote."""
    response = read_channels(response)
    text = response.lstrip().removeprefix(THINK).lstrip()
    if END_THINK not in text and not finished:
        return response if form.block is ThinkBlock.ABSENT else text
    reasoning, tag, answer = text.rpartition(END_THINK)
    if form.thinks and not (reasoning.strip() or find_final_answer(answer)):
        # The teacher reasons without tags, and an empty block would teach the student to skip its reasoning.
        last_paragraph = answer.strip().rpartition("\n\n")[2]
        return form.fit(f"{answer.strip()}\n{END_THINK}\n\n{last_paragraph}")
    if not tag:
        return form.fit(text)
    return form.fit(response if response.lstrip().startswith(THINK) else f"{THINK}\n{text}")


class ChatServer:
    def __init__(
        self,
        url: str,
        model: str,
        key: str | None,
        template_options: Mapping[str, Any],
        max_tokens: int,
        temperature: float = 0,
        block: ThinkBlock | None = None,
    ) -> None:
        """`block` is the think block that the responses follow. If it is None, the server is asked about its own."""
        self._client = ServerClient("--server", url, key, _ANSWER_SECONDS, _RETRIES)
        self._url, self._openai = self._client.url, self._client.openai
        self._options = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "top_p": 1.0}
        self._spelling = 0  # of `_PLAIN_SAMPLING`
        self._extra_body = {"chat_template_kwargs": dict(template_options)} if template_options else {}
        self._block = block
        self._block_lock = threading.Lock()

    def check(self, chat: Chat) -> None:
        """Raise if the chat cannot be sent. Only the server knows what it can read."""
        for message in chat.messages:
            parts = () if isinstance(message["content"], str) else message["content"]
            if any(part["type"] == "video" and read_entry(part) != WHOLE_VIDEO for part in parts):
                raise OraRLError(f"{chat.where}: a server would see the whole video, and not its clip. Load the model.")
            if any(part["type"] == "video" and not isinstance(part["video"], str) for part in parts):
                raise OraRLError(f"{chat.where}: a server takes a video as one file, and not as a list of frames.")

    def stream(self, waiting: deque[tuple[Key, Chat]], size: int) -> Iterator[tuple[Key, Answer | PromptRefused]]:
        """Keep `size` requests under way. After a failure, yield the answers to the others before raising it."""
        under_way: dict[Future[Answer], Key] = {}
        threads, failure = DaemonThreads(), None
        while under_way or (waiting and failure is None):
            while waiting and len(under_way) < size and failure is None:
                key, chat = waiting.popleft()
                under_way[threads.submit(self._ask, chat)] = key
            for future in wait(under_way, return_when=FIRST_COMPLETED).done:
                key, error = under_way.pop(future), future.exception()
                if error is None or isinstance(error, PromptRefused):
                    yield key, error or future.result()
                else:
                    failure = failure or error
        if failure is not None:
            raise failure

    def _ask(self, chat: Chat) -> Answer:
        """Ask until the server gives an answer. One that it broke off, or that is empty, is none."""
        messages = [_encode(message, chat.where) for message in chat.messages]
        for attempt in range(_RETRIES + 1):
            sampling = {"seed": (chat.seed + attempt) % 2**31} if self._options["temperature"] else {}
            text, reason = self._read(self._post_plainly(chat.where, messages=messages, **sampling), chat.where)
            if text.strip() and reason not in _BROKEN_OFF:
                return Answer(text, finished=reason not in _UNFINISHED)
        fault = f"ended with finish_reason {reason}" if reason in _BROKEN_OFF else "had no content"
        raise PromptRefused(f"{chat.where}: the last of {_RETRIES + 1} replies from {self._url} {fault}.")

    def _read(self, reply: Any, where: str) -> tuple[str, Any]:
        """Return a reply's text, with any reasoning, and its `finish_reason`."""
        try:
            choice = reply.json()["choices"][0]
            content = choice["message"].get("content")
            reasoning = next(filter(None, map(choice["message"].get, _REASONING_FIELDS)), "")
        except (ValueError, LookupError, TypeError, AttributeError):  # It may be any text.
            raise OraRLError(self._describe(reply, where)) from None
        if not (isinstance(content, str | None) and isinstance(reasoning, str)):
            raise OraRLError(self._describe(reply, where))
        text = content or ""
        if reasoning and not text.lstrip().startswith(THINK):  # Some servers leave the reasoning in the content too.
            text = _join_reasoning(reasoning, content, self._find_block())
        # JSON can spell half of a character, which no tokenizer reads.
        return text.encode(errors="replace").decode(), choice.get("finish_reason")

    def find_weights(self) -> str | None:
        """Return the path of the weights behind the model's name, if the server shows it as vLLM does."""
        with contextlib.suppress(self._openai.APIError, ValueError, LookupError, TypeError, AttributeError):
            cards = self._client.api.with_options(max_retries=0).models.with_raw_response.list().http_response.json()
            return next((card.get("root") for card in cards["data"] if card["id"] == self._options["model"]), None)
        return None

    def opens_think_block(self) -> bool:
        """Return whether the answers so far are known to start inside a think block."""
        return self._block is ThinkBlock.OPEN

    def _find_block(self) -> ThinkBlock:
        """Return whether the server's chat template opens the think block, which its parser's output does not show.

        Other servers may refuse vLLM's `return_prompt_text`, so it goes into one request of its own.
        """
        with self._block_lock:
            if self._block is not None:
                return self._block
            prompt = None
            extra_body = self._extra_body | {"return_prompt_text": True}
            with contextlib.suppress(PromptRefused):
                reply = self._post("A prompt of one question", messages=ANY_CHAT, max_tokens=1, extra_body=extra_body)
                with contextlib.suppress(ValueError, AttributeError):
                    prompt = reply.json().get("prompt_text")
            if not isinstance(prompt, str):
                logger.warning(
                    "orarl: %s returns the reasoning apart, and does not show whether its chat template opens the "
                    "think block. Each response therefore starts with <think>. If the template writes that tag, name "
                    "the model with --tokenizer (orarl eval) or --student (orarl teacher generate).",
                    self._url,
                )
                prompt = ""
            self._block = ThinkBlock.after(prompt)
            return self._block

    def _post_plainly(self, where: str, **request: Any) -> Any:
        """Post a request with the first spelling of `_PLAIN_SAMPLING` that the server does not refuse by name."""
        while True:
            fields = _PLAIN_SAMPLING[spelling := self._spelling]
            try:
                return self._post(where, extra_body=self._extra_body | fields, **request)
            except PromptRefused as refusal:
                if not any(name in str(refusal) for name in fields):
                    raise
            if self._spelling == spelling:
                self._spelling += 1
                if not _PLAIN_SAMPLING[self._spelling]:
                    logger.warning("orarl: %s keeps its own top_k and repetition penalty, as it takes none.", self._url)

    def _post(self, where: str, **request: Any) -> Any:
        """Return the server's HTTP response, or raise unless its status is a success."""
        try:
            return self._client.api.chat.completions.with_raw_response.create(**self._options | request).http_response
        except self._openai.APIConnectionError as error:
            raise OraRLError(
                f"Cannot reach {self._url} ({type(error.__cause__).__name__}). "
                "The same command goes on where it stopped."
            ) from None
        except self._openai.APIStatusError as error:
            kind = PromptRefused if error.status_code in _REFUSALS else OraRLError
            raise kind(self._describe(error.response, where)) from None

    def _describe(self, reply: Any, where: str) -> str:
        return f"{where}: {self._url} answered {reply.status_code}, {self._client.quote(reply.text)}."


def _encode(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    content = message["content"]
    parts = content if isinstance(content, str) else [_encode_part(part, where) for part in content]
    return {"role": message["role"], "content": parts}


def _encode_part(part: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Encode an image as training saw it, and a video as its whole file, from which vLLM or SGLang picks frames."""
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] != "video":
        [image], _ = decode_media([{"content": [part]}], _PATCH_SIZE, where)
        file = io.BytesIO()
        image.save(file, "PNG")
        return {"type": "image_url", "image_url": {"url": embed(file.getvalue(), "image/png")}}
    url = part["video"]
    if not url.startswith(REMOTE):
        url = embed(Path(url.removeprefix("file://")).read_bytes(), mimetypes.guess_type(url)[0] or "video/mp4")
    return {"type": "video_url", "video_url": {"url": url}}
