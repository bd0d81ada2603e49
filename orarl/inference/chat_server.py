"""Gets greedy answers from an OpenAI-compatible server that the user names."""

import contextlib
import io
import mimetypes
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from pydantic import AnyHttpUrl

from orarl.config.validation import must, validate
from orarl.data.media import REMOTE, embed
from orarl.errors import OraRLError, excerpt, import_extra
from orarl.inference.answers import Answer, Chat
from orarl.models.chat_media import decode_media

_PATCH_SIZE = 16  # This is Qwen3-VL's. A server scales an image again if its model needs another size.
_CONNECT_SECONDS = 30
_ANSWER_SECONDS = 1800
_RETRIES = 4
_ServerUrl = Annotated[AnyHttpUrl, must("be a URL such as http://localhost:8000/v1")]


class ChatServer:
    def __init__(
        self, url: str, model: str, key: str | None, template_options: Mapping[str, Any], max_tokens: int
    ) -> None:
        parsed = validate("--server", url.rstrip("/").removesuffix("/chat/completions"), _ServerUrl)
        self._url = f"{parsed}v1" if parsed.path == "/" else str(parsed)
        self._openai = openai = import_extra("openai", "report", "Asking a server")
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=key or "unused",
            timeout=openai.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
            max_retries=_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        # The account that the environment names is meant for OpenAI, so this server gets only the key given for it.
        headers = {"OpenAI-Organization": openai.Omit(), "OpenAI-Project": openai.Omit()}
        headers["Authorization"] = f"Bearer {key}" if key else openai.Omit()
        self._options = {"model": model, "max_tokens": max_tokens, "temperature": 0, "extra_headers": headers}
        if template_options:
            self._options["extra_body"] = {"chat_template_kwargs": dict(template_options)}

    def check(self, chat: Chat) -> None:
        """Accept every chat, because only the server knows what it can read."""

    def answer(self, chats: Sequence[Chat]) -> list[Answer]:
        with ThreadPoolExecutor(len(chats)) as threads:
            return list(threads.map(self._ask, chats))

    def _ask(self, chat: Chat) -> Answer:
        messages = [_encode(message, chat.where) for message in chat.messages]
        try:
            reply = self._client.chat.completions.with_raw_response.create(messages=messages, **self._options)
        except self._openai.APIConnectionError as error:
            raise OraRLError(
                f"Cannot reach {self._url} ({type(error.__cause__).__name__}). "
                "The same command goes on where it stopped."
            ) from None
        except self._openai.APIStatusError as error:
            reply = error.response
        else:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # It may be any text.
                choice = reply.parse().choices[0]
                if isinstance(choice.message.content, str | None):
                    return Answer(choice.message.content or "", choice.finish_reason != "length")
        raise OraRLError(f"{chat.where}: {self._url} answered {reply.status_code}, {excerpt(reply.text, 400)}.")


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
    if not isinstance(url, str):
        raise OraRLError(f"{where}: a server takes a video as one file, and not as a list of frames.")
    if not url.startswith(REMOTE):
        url = embed(Path(url.removeprefix("file://")).read_bytes(), mimetypes.guess_type(url)[0] or "video/mp4")
    return {"type": "video_url", "video_url": {"url": url}}
