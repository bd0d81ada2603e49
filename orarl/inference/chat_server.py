"""Greedy answers from an OpenAI-compatible server that the user names."""

import base64
import io
import mimetypes
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from orarl.data.media import REMOTE
from orarl.errors import OraRLError, excerpt, import_extra
from orarl.inference.answers import Answer, Chat
from orarl.models.chat_media import decode_media

_PATCH_SIZE = 16  # Qwen3-VL's. A server scales an image again where its model needs another.
_SECONDS = 30, 1800  # to connect, and for an answer
_RETRIES, _FIRST_PAUSE = 4, 0.5


class ChatServer:
    def __init__(
        self, url: str, model: str, key: str | None, template_options: Mapping[str, Any], max_tokens: int
    ) -> None:
        if not url.startswith(REMOTE):
            raise OraRLError(f"--server must be a URL such as http://localhost:8000/v1, not {url!r}.")
        url = url.rstrip("/").removesuffix("/chat/completions")
        self._url = f"{url}{'' if urlsplit(url).path else '/v1'}/chat/completions"
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._options: dict[str, Any] = {"model": model, "max_tokens": max_tokens, "temperature": 0}
        self._options |= {"chat_template_kwargs": dict(template_options)} if template_options else {}
        self._requests = import_extra("requests", "report", "Asking a server")

    def check(self, chat: Chat) -> None:
        """Only the server knows what it can read."""

    def answer(self, chats: Sequence[Chat]) -> list[Answer]:
        with ThreadPoolExecutor(len(chats)) as threads:
            return list(threads.map(self._ask, chats))

    def _ask(self, chat: Chat) -> Answer:
        requests, body = self._requests, self._options | {"messages": [_encode(m, chat.where) for m in chat.messages]}
        busy = {"status_forcelist": (429, 502, 503, 504), "allowed_methods": None, "raise_on_status": False}
        retry = requests.adapters.Retry(_RETRIES, backoff_factor=_FIRST_PAUSE, **busy)
        try:
            with requests.Session() as session:
                session.mount(self._url, requests.adapters.HTTPAdapter(max_retries=retry))
                reply = session.post(
                    self._url, json=body, headers=self._headers, timeout=_SECONDS, allow_redirects=False
                )
        except requests.RequestException as error:
            reason = type(error).__name__
            raise OraRLError(
                f"Cannot reach {self._url} ({reason}). The same command goes on where it stopped."
            ) from None
        try:
            choice = reply.json()["choices"][0]
            if isinstance(text := choice["message"]["content"] or "", str):
                return Answer(text, choice.get("finish_reason") != "length")
        except (ValueError, LookupError, TypeError):
            pass
        raise OraRLError(f"{chat.where}: {self._url} answered {reply.status_code}, {excerpt(reply.text, 400)}.")


def _encode(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    content = message["content"]
    parts = content if isinstance(content, str) else [_encode_part(part, where) for part in content]
    return {"role": message["role"], "content": parts}


def _encode_part(part: Mapping[str, Any], where: str) -> dict[str, Any]:
    """An image goes as training saw it. A video goes whole, as vLLM and SGLang take it, and they pick its frames."""
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] != "video":
        [image], _ = decode_media([{"content": [part]}], _PATCH_SIZE, where)
        image.save(file := io.BytesIO(), "PNG")
        return {"type": "image_url", "image_url": {"url": _as_url(file.getvalue(), "image/png")}}
    if not isinstance(url := part["video"], str):
        raise OraRLError(f"{where}: a server takes a video as one file, and not as a list of frames.")
    if not url.startswith(REMOTE):
        url = _as_url(Path(url.removeprefix("file://")).read_bytes(), mimetypes.guess_type(url)[0] or "video/mp4")
    return {"type": "video_url", "video_url": {"url": url}}


def _as_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
