"""The client of an OpenAI-compatible server that the user names. It keeps the server's secrets out of messages."""

import base64
import json
import re
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AnyHttpUrl

from orarl.config.validation import must, validate
from orarl.errors import OraRLError, excerpt, import_extra

_CONNECT_SECONDS = 30
_ServerUrl = Annotated[AnyHttpUrl, must("be a URL such as http://localhost:8000/v1")]
_LOGIN = re.compile(r"(?P<scheme>\w+://)?(?:(?P<login>.*)@)?(?P<rest>[^?]*)(?P<query>\?.*)?", re.DOTALL)
_PLAIN_HEADERS = ("accept", "accept-encoding", "connection", "content-length", "content-type", "host", "user-agent")
_OWN_HEADER = "x-stainless-raw-response"  # `openai` reads this one back from the request.


class ServerClient:
    def __init__(self, setting: str, url: str, key: str | None, seconds: float, retries: int) -> None:
        """`setting` names the URL in an error. A request is repeated after a timeout, a lost connection or a 5xx."""
        parts = _LOGIN.fullmatch(url)
        assert parts is not None
        if parts["query"]:
            raise OraRLError(f"{setting} cannot have a part after `?`. Give a key through an environment variable.")
        base = (parts["scheme"] or "") + parts["rest"].rstrip("/").removesuffix("/completions").removesuffix("/chat")
        parsed = validate(setting, base, _ServerUrl)
        self.url = f"{parsed}v1" if parsed.path == "/" else str(parsed)  # This has no login.

        login = unquote(parts["login"] or "")
        if key and login:
            raise OraRLError(f"{setting} has a login, and a key is named too. A request carries only one of them.")
        if key and not re.fullmatch(r"[ -~]+", key):
            raise OraRLError(f"The key for {self.url} has a line break or another character that HTTP cannot send.")
        basic = base64.b64encode((login if ":" in login else f"{login}:").encode()).decode() if login else ""
        self._authorization = f"Bearer {key}" if key else basic and f"Basic {basic}"
        self._secrets = list(filter(None, (key, basic, login.partition(":")[2] or login)))

        self.openai = openai = import_extra("openai", "report", "Asking a server")
        self.api = openai.OpenAI(
            base_url=self.url,
            api_key="unused",
            timeout=openai.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._authorize]}),
        )

    def quote(self, reply: str) -> str:
        """Return a server's text for a message. A server that refuses a key may repeat it."""
        for secret in self._secrets:
            for spelling in (secret, json.dumps(secret)[1:-1], json.dumps(secret)[1:-1].replace("/", "\\/")):
                reply = reply.replace(spelling, "***")
        return excerpt(reply, 400)

    def _authorize(self, request: Any) -> None:
        """Leave only this server's own credentials. `openai` adds those that the environment holds for OpenAI."""
        for name in [name for name in request.headers if name.lower() not in (*_PLAIN_HEADERS, _OWN_HEADER)]:
            del request.headers[name]
        if self._authorization:
            request.headers["Authorization"] = self._authorization
