"""Connects to the OpenAI-compatible server that a command's flags name."""

import argparse
import os
from typing import TYPE_CHECKING

from orarl.errors import OraRLError
from orarl.models.response_form import ThinkBlock

if TYPE_CHECKING:  # It loads torch, which scoring a file of predictions does not need.
    from orarl.inference.chat_server import ChatServer


def connect(options: argparse.Namespace, model: str, temperature: float, block: ThinkBlock | None) -> "ChatServer":
    from orarl.inference.chat_server import ChatServer

    if options.api_key_env is not None and not os.environ.get(options.api_key_env):
        raise OraRLError("--api-key-env takes the name of an environment variable, and that one is not set.")
    key = os.environ[options.api_key_env].strip() if options.api_key_env else None
    return ChatServer(options.server, model, key, options.chat_template_kwargs, options.max_tokens, temperature, block)
