"""Reads the flags that say which server answers, and how it samples."""

import argparse
import os
from typing import TYPE_CHECKING

from orarl.errors import OraRLError
from orarl.models.response_form import ThinkBlock

if TYPE_CHECKING:  # It loads torch, which scoring a file of predictions does not need.
    from orarl.inference.chat_server import ChatServer


def choose_temperature(options: argparse.Namespace, of_several: float) -> float:
    if options.samples > 1 and options.temperature == 0:
        raise OraRLError(f"At --temperature 0, all of the --samples {options.samples} would be the same response.")
    if options.temperature is not None:
        return options.temperature
    return of_several if options.samples > 1 else 0.0


def connect(options: argparse.Namespace, model: str, temperature: float, block: ThinkBlock | None) -> "ChatServer":
    from orarl.inference.chat_server import ChatServer

    if "chat_template" in options.chat_template_kwargs:
        raise OraRLError(
            "A server keeps its own chat template. Start it with that one, as by vllm serve --chat-template."
        )
    if options.api_key_env is not None and not os.environ.get(options.api_key_env):
        raise OraRLError("--api-key-env takes the name of an environment variable, and that one is not set.")
    key = os.environ[options.api_key_env].strip() if options.api_key_env else None
    return ChatServer(options.server, model, key, options.chat_template_kwargs, options.max_tokens, temperature, block)
