"""Runs `orarl recipes`, which lists the recipes that come with the package, or copies one out to edit."""

import argparse
import re
import shlex
from pathlib import Path

import yaml

from orarl.cli.terminal import show, table
from orarl.errors import OraRLError, suggest
from orarl.integrations.launch.shipped import RECIPES

# How the files in each folder are used.
_COMMANDS = {
    "": "python -m verl.trainer.main_ppo --config-dir {folder} --config-name {stem}",
    "easyr1": "python -m orarl.easyr1 config={file}",
    "mixtures": "orarl data prepare {file} --out train.parquet",
    "kuberay": "kubectl apply -f {file}",
}


def run_recipes(options: argparse.Namespace) -> int:
    paths = sorted(RECIPES.glob("**/*.yaml"), key=lambda path: (len(path.parts), path))
    recipes = {path.relative_to(RECIPES).with_suffix("").as_posix(): path for path in paths}
    if options.name is None:
        if options.out is not None:
            raise OraRLError("--out copies one recipe, so name it. `orarl recipes` lists them.")
        rows = [[name, _summarise(path)] for name, path in recipes.items()]
        usage = "Run one that has no / in its name with --config-name NAME. Copy any with: orarl recipes NAME --out DIR"
        show([*table(["recipe", "what it does"], rows), "", usage])
        return 0
    name = options.name.removesuffix(".yaml")
    if name not in recipes:
        raise OraRLError(f"There is no recipe {name}. {suggest(name, recipes)}")
    if options.out is None:
        print(recipes[name].read_text(encoding="utf-8"), end="")
    else:
        code = [path for path in [recipes[name].with_suffix(".py")] if path.exists()]
        show(_copy([*_with_parents(recipes[name]), *code], options.out, _COMMANDS[name.rpartition("/")[0]]))
    return 0


def _summarise(path: Path) -> str:
    """Return the first sentence of the comment at the top."""
    comment = " ".join(re.findall(r"^# (.*)", path.read_text(encoding="utf-8"), re.MULTILINE))
    return re.split(r"(?<=[.:])\s", comment)[0].rstrip(".:")


def _with_parents(path: Path) -> list[Path]:
    """Return the recipe and those that it builds on, so that a copy shows its settings and no upgrade changes them."""
    names = yaml.safe_load(path.read_text(encoding="utf-8")).get("defaults", ())
    parents = (path.with_name(f"{name}.yaml") for name in names if "/" not in name)
    return [path, *(each for parent in parents if parent.exists() for each in _with_parents(parent))]


def _copy(paths: list[Path], folder: Path, command: str) -> list[str]:
    target = folder / paths[0].name
    if target.exists():
        raise OraRLError(f"{target} exists already. Remove it, or choose another --out.")
    lines = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            if (copy := folder / path.name).exists():
                lines.append(f"Kept your {copy}, on which it builds.")
            else:
                copy.write_bytes(path.read_bytes())
                lines.append(f"Wrote {copy}.")
    except OSError as error:
        raise OraRLError(f"Cannot write to {folder}: {error.strerror}.") from None
    words = {"folder": shlex.quote(str(folder)), "file": shlex.quote(str(target)), "stem": target.stem}
    presets = re.findall(r"--config-name \w+( \+orarl=\S+)", target.read_text(encoding="utf-8"))
    return [*lines, f"After editing, run: {command.format(**words)}{''.join(presets)}"]
