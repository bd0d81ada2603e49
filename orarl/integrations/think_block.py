"""Tells the built-in tasks at launch whether the prompts open a think block, since a reward function sees no prompt."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from orarl.models.turns import expects_end_of_think_block, load_tokenizer

logger = logging.getLogger(__name__)


def must_close_think_block(
    model: str, template: str | None, template_options: Mapping[str, Any], runs_code: bool, key: str
) -> bool:
    """Return whether a response without </think> is unfinished reasoning. `key` names the host's reward arguments."""
    setting = f"{key}.starts_in_think_block"
    try:
        tokenizer = load_tokenizer(os.path.expanduser(model), runs_code)
    except (OSError, ValueError):  # The launcher's node may lack the model. If every node does, the host says so.
        logger.warning(
            "orarl: cannot read the chat template of %s here. If it opens a think block, set %s=true.", model, setting
        )
        return False
    tokenizer.chat_template = template or tokenizer.chat_template
    if must_close := expects_end_of_think_block(tokenizer, template_options):
        logger.info("orarl: under the built-in tasks, a response that never closes its think block scores 0.")
    return must_close
