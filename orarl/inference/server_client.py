"""The client of an OpenAI-compatible server that the user names."""

from typing import Annotated, Any

from pydantic import AnyHttpUrl

from orarl.config.validation import must, validate
from orarl.errors import import_extra

_CONNECT_SECONDS = 30
_ServerUrl = Annotated[AnyHttpUrl, must("be a URL such as http://localhost:8000/v1")]


class ServerClient:
    def __init__(self, setting: str, url: str, key: str | None, seconds: float, retries: int) -> None:
        """`setting` names the URL in an error. A request is repeated after a timeout, a lost connection or a 5xx."""
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        parsed = validate(setting, base, _ServerUrl)
        self.url = f"{parsed}v1" if parsed.path == "/" else str(parsed)
        self.openai = openai = import_extra("openai", "report", "Asking a server")
        self.api = openai.OpenAI(
            base_url=self.url,
            api_key=key or "unused",
            timeout=openai.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        # The account that the environment names is meant for OpenAI, so this server gets only the key given for it.
        self.headers: dict[str, Any] = {"OpenAI-Organization": openai.Omit(), "OpenAI-Project": openai.Omit()}
        self.headers["Authorization"] = f"Bearer {key}" if key else openai.Omit()
