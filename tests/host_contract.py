"""Finds the members of a host that our source relies on, and how the installed host defines them.

A contract is a table of the form `{"module" or "module:Class": {member: signature}}`. A signature reads like
"batch, metrics=, **kwargs", where `=` marks a default. Of a member that is marked `EXISTS`, such as
an attribute, only the existence is checked.
"""

import ast
import collections
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from pathlib import Path

from orarl.integrations.patching import Patch
from tests.conftest import ROOT

EXISTS = None
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# EasyR1's group of workers takes its methods from the worker's class, once it has started.
_DEFINED_BY = {"verl.single_controller.ray:RayWorkerGroup": "verl.workers.fsdp_workers:FSDPWorker"}
_NEED_VLLM = {"verl.workers.rollout.vllm_rollout.vllm_async_server"}  # to be imported
# Python documents these names, although they begin with an underscore.
_STANDARD_LIBRARY = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}


def source_files(for_easyr1):
    """Return the files of the adapter for EasyR1, or all the others."""
    files = sorted((ROOT / "orarl").rglob("*.py"))
    return [path for path in files if ("easyr1" in path.relative_to(ROOT).with_suffix("").parts) == for_easyr1]


@functools.cache
def parse(path):
    return ast.parse(Path(path).read_text(encoding="utf-8"))


def find_patches(files):
    indexes = [_import(path) for path in files if path.name == "patches.py"]
    return [value for index in indexes for value in vars(index).values() if isinstance(value, Patch)]


def find_foreign_private_names(files):
    """Return the private names that these files read, call, set or import without defining them."""
    everything = [*source_files(for_easyr1=True), *source_files(for_easyr1=False)]
    ours_anywhere = {name for path in everything for name in _defined_names(parse(path))}
    names = set()
    for path in files:
        ours_here = _defined_names(parse(path))
        for node in ast.walk(parse(path)):
            if isinstance(node, ast.Attribute):
                ours = ours_anywhere if ast.unparse(node.value) in ("self", "cls", "super()") else ours_here
                names |= {node.attr} - ours
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith(("orarl", "__future__")):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
                names |= {str(name.value) for name in node.args[1:2] if isinstance(name, ast.Constant)} - ours_here
    return {name for name in names if _is_private(name)} - _STANDARD_LIBRARY


def find_inherited_members(files):
    """Return the methods that our subclasses override, and the private members that they share with a host's class.

    Each is a pair of the host's class and a name. Abstract methods are left out, because Python checks those.
    """
    modules = [_import(path) for path in files if "integrations" in path.relative_to(ROOT).parts]
    classes = {value for module in modules for value in vars(module).values() if inspect.isclass(value)}
    members = set()
    for cls in filter(_is_ours, classes):
        hosts = [base for base in cls.__mro__ if base.__module__.startswith("verl.")]
        if not hosts:
            continue
        nodes = [node for base in filter(_is_ours, cls.__mro__) for node in ast.walk(_class_node(base))]
        names = {name for base in filter(_is_ours, cls.__mro__) for name, _ in _methods(_class_node(base))}
        names |= {node.attr for node in nodes if _is_on_self(node) and _is_private(node.attr)}
        for name in names - {name for host in hosts for name in getattr(host, "__abstractmethods__", ())}:
            owner = next((host for host in hosts if name in _members(_class_node(host))), None)
            if owner is not None and not name.startswith("__"):
                members.add((f"{owner.__module__}:{owner.__name__}", name))
    return members


def describe(target, name):
    """Return a member's signature, or `EXISTS`, from the host's source. Raise KeyError if it has no such member.

    The source also shows what only an instance has, what only a GPU machine defines, and what we have patched.
    """
    if target in _NEED_VLLM:
        return _describe_from_file(target, name)
    owner = pkgutil.resolve_name(_DEFINED_BY.get(target, target))
    if target == "torch:ops.aten":
        arguments = getattr(owner, name).default._schema.arguments
        return ", ".join(each.name + ("=" if each.has_default_value() else "") for each in arguments)
    if inspect.ismodule(owner):
        node = _members(parse(owner.__file__))[name]
    else:
        bases = [base for base in owner.__mro__ if base.__module__.partition(".")[0] not in sys.stdlib_module_names]
        bases = [base for base in bases if base.__module__ != "torch._C"]  # It has no source.
        node = collections.ChainMap(*(_members(_class_node(base)) for base in bases))[name]
    if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith(("verl.", "ray."))):
        return describe(importlib.util.resolve_name("." * node.level + node.module, owner.__package__), name)
    return _signature(node) if isinstance(node, _FUNCTIONS) else EXISTS


def _describe_from_file(target, name):
    path = Path(importlib.util.find_spec("verl").origin).parents[1] / f"{target.replace('.', '/')}.py"
    node = _members(parse(path))[name]
    return _describe_from_file(node.module, name) if isinstance(node, ast.ImportFrom) else _signature(node)


def assert_defined(target, members):
    """Assert that the host has these members, with these signatures."""
    found = {name: describe(target, name) for name in members}
    changed = {name: found[name] for name in members if members[name] not in (EXISTS, found[name])}
    assert not changed, f"{target} now has these signatures: {changed}"


def assert_complete(contract, files):
    """Assert that the contract lists all that these files rely on, and nothing else."""
    listed = {(target, name) for target, members in contract.items() for name in members}
    patched = {(patch.target, name) for patch in find_patches(files) for name in patch.members if name != "__new__"}
    located = patched | find_inherited_members(files)
    private_names = find_foreign_private_names(files)
    missing = {f"{target}: {name}": describe(target, name) for target, name in sorted(located - listed)}
    assert not missing, f"Add these to the contract: {missing}"
    unlisted = private_names - {name for _, name in listed}
    assert not unlisted, f"Add these to the contract, each under its owner: {unlisted}"
    unused = {(target, name) for target, name in listed - located if name not in private_names}
    assert not unused, f"Remove these from the contract: {unused}"


def _import(path):
    return importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))


def _is_ours(cls):
    return cls.__module__.startswith("orarl.")


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _is_on_self(node):
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


@functools.cache
def _defined_names(tree):
    nodes = list(ast.walk(tree))
    names = {node.name for node in nodes if isinstance(node, (*_FUNCTIONS, ast.ClassDef))}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return names | {node.attr for node in nodes if _is_on_self(node) and isinstance(node.ctx, ast.Store)}


@functools.cache
def _class_node(cls):
    """Return a class's definition. torch gives some classes a public module's name, so its methods are asked too."""
    modules = dict.fromkeys(each.__module__ for each in (cls, *filter(inspect.isfunction, vars(cls).values())))
    nodes = (node for module in modules for node in ast.walk(parse(importlib.import_module(module).__file__)))
    return next(node for node in nodes if isinstance(node, ast.ClassDef) and node.name == cls.__name__)


def _methods(class_node):
    return [(node.name, node) for node in class_node.body if isinstance(node, _FUNCTIONS)]


@functools.cache
def _members(scope):
    """Return the node that defines each name of a module or a class, or of that class's instances."""
    members = {}
    if isinstance(scope, ast.ClassDef):
        members = {node.attr: node for node in ast.walk(scope) if _is_on_self(node) and isinstance(node.ctx, ast.Store)}
    pending = list(scope.body)
    for node in pending:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            members[node.name] = node
        elif isinstance(node, ast.ImportFrom):
            members |= {alias.asname or alias.name: node for alias in node.names}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            members[node.id] = node
        else:
            pending += ast.iter_child_nodes(node)
    return members


def _signature(function):
    arguments = function.args
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    required = len(positional) - len(arguments.defaults)
    parts = [name for name in positional[:required] if name not in ("self", "cls")]
    parts += [f"{name}=" for name in positional[required:]]
    if arguments.vararg or arguments.kwonlyargs:
        parts.append(f"*{arguments.vararg.arg}" if arguments.vararg else "*")
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parts.append(each.arg if default is None else f"{each.arg}=")
    if arguments.kwarg:
        parts.append(f"**{arguments.kwarg.arg}")
    return ("async " if isinstance(function, ast.AsyncFunctionDef) else "") + ", ".join(parts)
