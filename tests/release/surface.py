"""Describes the public surface of whichever orarl is imported, as plain data.

Run as a script under release 0babcc4, it wrote `surface.yaml`. The tests describe today's code in the same way.
"""

import argparse
import dataclasses
import inspect
import json
import sys
from pathlib import Path
from unittest import mock

import yaml

import orarl
from orarl.cli.main import main
from orarl.config import read_settings


def released(section):
    return yaml.load(Path(__file__).with_name("surface.yaml").read_text(), yaml.CSafeLoader)[section]


def plain(value):
    """Turn tuples into lists and paths into text, as a YAML file holds them."""
    return json.loads(json.dumps(value, default=str))


def flatten(tree, prefix=""):
    """Turn {"a": {"b": 1}} into {"a.b": 1}."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def describe_arguments(function):
    """Map each argument to its kind, its position if it has one, and its default if it has one."""
    arguments = {}
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.kind is argument.VAR_KEYWORD:
            arguments["**"] = {"kind": argument.kind.name}
            continue
        description = {"kind": argument.kind.name}
        if argument.kind is not argument.KEYWORD_ONLY:
            description["position"] = position
        if argument.default is not argument.empty:
            default = argument.default
            description["default"] = plain(vars(default) if hasattr(default, "__dict__") else default)
        arguments[argument.name] = description
    return arguments


def verl_registries():
    from verl.trainer.ppo.core_algos import get_adv_estimator_fn, get_policy_loss_fn

    return {"estimator orarl": get_adv_estimator_fn("orarl"), "policy loss opd": get_policy_loss_fn("opd")}


class _ParserBuilt(Exception):
    pass


def command_parsers():
    """Map each command, such as `orarl data check`, to the parser that `main` builds for it."""

    def hand_over(parser, *_):
        raise _ParserBuilt(parser)

    def walk(name, parser):
        yield name, parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for word, child in action.choices.items():
                    yield from walk(f"{name} {word}", child)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", hand_over):
        try:
            main([])
        except _ParserBuilt as built:
            return dict(walk("orarl", built.args[0]))
    raise AssertionError("The command line is no longer parsed by argparse.")


def describe_flags(parser):
    """Map each spelling of a flag, and `positional`, to how it is given and what it defaults to."""
    flags = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction | argparse._HelpAction):
            continue
        description = {"values": 1 if action.nargs is None else action.nargs}
        description["required"] = action.required and action.nargs != "*"  # Python 3.12 changed this for "*"
        description["repeats"] = isinstance(action, argparse._AppendAction)
        if action.default not in (None, argparse.SUPPRESS):
            description["default"] = plain(action.default)
        for spelling in action.option_strings or ["positional"]:
            flags[spelling] = dict(description)
    return flags


def settings_by_key(section):
    """Parse an `algorithm.orarl` section, and map every key to its value."""
    settings = dataclasses.asdict(read_settings(section))
    del settings["has_reward_range"]
    return plain(flatten(settings.pop("method") | settings.pop("objective") | settings))


def describe_yaml_files(folder):
    paths = sorted(folder.rglob("*.yaml"))
    return {path.relative_to(folder).as_posix(): flatten(yaml.safe_load(path.read_text())) for path in paths}


if __name__ == "__main__":
    surface = {
        "arguments": {name: describe_arguments(getattr(orarl, name)) for name in orarl.__all__ if name != "OraRLError"},
        "registries": {name: describe_arguments(function) for name, function in verl_registries().items()},
        "commands": {name: describe_flags(parser) for name, parser in command_parsers().items()},
        "settings": settings_by_key(None),
        "presets": describe_yaml_files(Path("configs/orarl")),
        "recipes": describe_yaml_files(Path("recipes")),
    }
    yaml.safe_dump(surface, sys.stdout, default_flow_style=None, sort_keys=False, width=120)
