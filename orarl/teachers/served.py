"""Teachers behind OpenAI-compatible servers. The driver asks them, so a failure never leaves a rank waiting.

A request to `/completions` has a whole row's token ids as its prompt. With `echo`, vLLM and SGLang return the log-prob
of each of those tokens, at temperature 1, and then that of the token which they add.
"""

import contextlib
import os
import string
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orarl.config import PREFIX
from orarl.config.objective import ServerSettings, TeacherSettings
from orarl.errors import OraRLError, excerpt, suggest
from orarl.losses.anchor import LOG_FLOOR
from orarl.models.passes.packing import TokenRow
from orarl.models.server_client import ServerClient
from orarl.models.turns import find_turn_end, load_tokenizer, read_generation_config
from orarl.teachers.translation import Translator
from orarl.teachers.vocabulary import OtherTokens

LogProbs = NDArray[np.float32]

# SGLang refuses `max_tokens=0`, and gives the prompt no log-probs under `logprobs=0`.
_REQUEST = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 1}
SPARE_TOKENS = 7  # SGLang keeps this much of its context free beside a prompt, and vLLM 1.
_PROBED_TOKENS = 64
_KEY = f"{PREFIX}.teacher"


class _Refused(OraRLError):
    """The server does not take the request, as when it has ids beyond the model's vocabulary."""


class ServedTeacher:
    translator: Translator | None = None  # None if the teacher has the student's tokens

    def __init__(self, setting: str, address: ServerSettings, settings: TeacherSettings) -> None:
        """Connect, and find the model's name. `setting` is the key under which the user gave this address."""
        key = None if settings.api_key_env is None else os.environ.get(settings.api_key_env, "").strip()
        if key == "":
            raise OraRLError(f"{_KEY}.api_key_env takes the name of an environment variable, and that one is not set.")
        self._client = ServerClient(f"{setting}.server", address.server, key, settings.timeout, settings.retries)
        self.url, self._setting, self._settings = self._client.url, setting, settings
        with self._asking("The request for its models"):
            reply = self._client.api.models.with_raw_response.list().http_response
            cards = {str(card["id"]): card for card in reply.json()["data"]}
        if address.model not in cards and (address.model or len(cards) != 1):
            choices = suggest(address.model or "", list(cards))
            raise OraRLError(f"Set {setting}.model to one of the {len(cards)} model(s) at {self.url}. {choices}")
        self.model = address.model or next(iter(cards))
        self.context: float = cards[self.model].get("max_model_len") or float("inf")
        self._tokenizers = [address.tokenizer] if address.tokenizer else [cards[self.model].get("root"), self.model]

    def match_tokens(self, student: Any, template_options: Mapping[str, Any]) -> None:
        """Find the server's tokenizer: the student's, or else one under a name that the server gives its model."""
        try:
            return self._check_tokens(student, template_options)
        except (OtherTokens, _Refused) as error:
            causes = [f"With the student's: {error}"]
        for name in dict.fromkeys(filter(None, self._tokenizers)):
            try:
                own = SimpleNamespace(
                    tokenizer=load_tokenizer(name, False), generation_config=read_generation_config(name)
                )
                self._check_tokens(own, {})
            except (OSError, ValueError) as error:
                causes.append(f"With {name}: {excerpt(str(error))}")
            else:
                self.translator = Translator(student, own, template_options, self.context - SPARE_TOKENS)
                return None
        raise OraRLError(
            f"The teacher's tokens are not the student's, and its own tokenizer was not found. Set {self._setting}."
            f"tokenizer to the name or folder of {self.model}. {' '.join(causes)}"
        )

    def _check_tokens(self, model: Any, template_options: Mapping[str, Any]) -> None:
        """Raise unless the server reads a spread of this model's ids as its tokenizer does.

        Only tokens of printable ASCII are compared, because each server has its own way to show part of a character.
        """
        tokenizer = model.tokenizer
        turn_end = find_turn_end(tokenizer, model.generation_config, template_options).token_id
        texts = {id_: tokenizer.decode([id_]).strip() for id_ in np.linspace(0, len(tokenizer) - 2, 512, dtype=int)}
        ids = [int(id_) for id_, text in texts.items() if text.isalnum() and set(text) <= set(string.printable)]
        ids = [*ids[:: max(len(ids) // _PROBED_TOKENS, 1)], turn_end]
        # A server that was started with `--return-tokens-as-token-ids` would otherwise show only the ids again.
        shown = self._echo(ids, "The check of its tokens", {"return_tokens_as_token_ids": False})["tokens"]
        for id_, theirs in zip(ids, shown, strict=False):
            if (ours := tokenizer.decode([id_])).strip() != str(theirs).strip():
                raise OtherTokens(f"id {id_} is {ours!r} here, and {theirs!r} at {self.url}.")

    def read(self, ids: list[int], name: str) -> LogProbs:
        """Return the log-prob of each token after the first. `name` names the row in an error."""
        return np.array(self._echo(ids, name)["token_logprobs"][1 : len(ids)], np.float32)

    def _echo(self, ids: list[int], name: str, options: dict[str, Any] | None = None) -> dict[str, list[Any]]:
        with self._asking(name):
            request = {"model": self.model, "prompt": ids, "extra_body": options}
            reply = self._client.api.completions.with_raw_response.create(**request, **_REQUEST).http_response
            echoed = reply.json()["choices"][0].get("logprobs") or {}
            values, tokens = echoed.get("token_logprobs") or [], echoed.get("tokens") or []
            has_all = len(values) == len(tokens) and len(values) - len(ids) in (0, 1)
            has_all = has_all and values[0] is None  # Nothing predicts the first token. Without it, all would shift.
        if not (has_all and all(isinstance(value, int | float) for value in values[1 : len(ids)])):
            raise OraRLError(
                f"{name}: the teacher at {self.url} returned {len(values)} log-probs for a prompt of {len(ids)} "
                "tokens, or some that are no numbers. It must give the prompt's under echo, as vLLM and SGLang do."
            )
        return {"tokens": tokens, "token_logprobs": values}

    @contextlib.contextmanager
    def _asking(self, name: str) -> Iterator[None]:
        openai, start = self._client.openai, f"{name}: the teacher at {self.url}"
        attempts = f"in {self._settings.retries + 1} attempt(s)"
        try:
            yield
        except openai.APITimeoutError:
            raise OraRLError(
                f"{start} did not answer within {self._settings.timeout:g} s, {attempts}. Raise {_KEY}.timeout, or "
                f"lower {_KEY}.concurrency."
            ) from None
        except openai.APIConnectionError as error:
            raise OraRLError(
                f"{start} could not be reached {attempts} ({type(error.__cause__).__name__}). Once it runs, the same "
                f"command resumes from the last checkpoint. To wait longer, raise {_KEY}.retries."
            ) from None
        except openai.APIStatusError as error:
            reply = self._client.quote(error.response.text)
            raise (_Refused if error.status_code == 400 else OraRLError)(
                f"{start} answered {error.status_code}, {reply}."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:  # The reply may be any text.
            raise OraRLError(f"{start} did not answer in OpenAI's format ({error!r}).") from None


class ServedTeachers:
    def __init__(self, settings: TeacherSettings, student: Any, template_options: Mapping[str, Any]) -> None:
        """Connect to each server, and find out how it reads the student's tokens."""
        self._concurrency, self._known_ids = settings.concurrency, len(student.tokenizer)
        self._turn_end = find_turn_end(student.tokenizer, student.generation_config, template_options).token_id
        self.by_source: dict[str | None, ServedTeacher] = {
            source: ServedTeacher(f"{_KEY}.by_source.{source}", address, settings)
            for source, address in settings.by_source.items()
        }
        if settings.server is not None:  # None stands for every other data source.
            self.by_source[None] = ServedTeacher(
                _KEY, ServerSettings(settings.server, settings.model, settings.tokenizer), settings
            )
        for teacher in self.by_source.values():
            teacher.match_tokens(student, template_options)

    def find(self, source: str) -> ServedTeacher | None:
        return self.by_source.get(source) or self.by_source.get(None)

    def read(self, rows: Sequence[TokenRow], sources: Sequence[str], names: Sequence[str]) -> list[LogProbs]:
        """Return the log-probs of each row's response, as its source's teacher reads it. Stop at the first failure."""
        has_failed = threading.Event()

        def read_row(row: TokenRow, source: str, name: str) -> LogProbs:
            teacher = self.find(source)
            assert teacher is not None
            if has_failed.is_set():
                return np.empty(0, np.float32)  # The failure is raised in place of the list that would hold this.
            # The student can sample ids that only pad its vocabulary. A server would refuse them.
            is_unknown = (row.tokens >= self._known_ids) & (teacher.translator is None)
            try:
                values = teacher.read(row.tokens.masked_fill(is_unknown, self._turn_end).tolist(), f"[{name}]")
            except OraRLError:
                has_failed.set()
                raise
            return np.where(is_unknown[1:], LOG_FLOOR, values.clip(LOG_FLOOR))[len(row.prompt) - 1 :].astype(np.float32)

        with ThreadPoolExecutor(self._concurrency) as threads:
            return list(threads.map(read_row, rows, sources, names))
