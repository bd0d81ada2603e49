"""Parses the command line and hands over to a command."""

import pkgutil
import sys
from collections.abc import Sequence

from orarl.cli.flags import make_parser
from orarl.cli.terminal import show
from orarl.errors import MissingExtra, OraRLError


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    words: list[str] = []
    if argv[:1] == ["submit"] and argv[1:] not in (["-h"], ["--help"]):  # Its words are Ray's and the trainer's.
        argv, words = argv[:1], argv[1:]
    # Overrides may stand on both sides of an option, which argparse's subcommands cannot parse.
    options, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or not hasattr(options, "arguments")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.arguments = [*getattr(options, "arguments", ()), *rest]
    options.words = words
    if template := getattr(options, "chat_template", None):  # transformers takes it as one more option.
        options.chat_template_kwargs = {**options.chat_template_kwargs, "chat_template": template}
    try:
        return int(pkgutil.resolve_name(options.handler)(options))
    except (OraRLError, MissingExtra) as error:
        show([f"orarl: {error}"], sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
