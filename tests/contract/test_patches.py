"""Reads the source to prove that a host's objects change only through the patches of an index."""

import ast
import re
from types import SimpleNamespace

import pytest

from orarl.integrations.patching import Patch
from tests.conftest import ROOT
from tests.host_contract import parse

FILES = {str(path.relative_to(ROOT / "orarl")): parse(path) for path in sorted((ROOT / "orarl").rglob("*.py"))}
INDEXES = [name for name in FILES if name.endswith("/patches.py")]

# A host hands us its settings and its batches to fill in, so a value that is written there changes none of its code.
HOST_DATA = re.compile(
    r"((self\.)?config|self\.worker|role|reward|manager|data|output|weight)(\.[a-z]\w*)*"
    r"|.*\.(batch|extra_info|meta_info|non_tensor_batch)"
)
# These are objects of Python and of autograd, and the command line's parser and options.
NO_HOST = re.compile(r"(ctx|logger|options|parser|sys)\.\w+")
# Each of these files may make the listed changes, for the reason in the comment above it.
ALLOWED = {
    # It undoes what verl's `apply_monkey_patch` does to classes. The index has it as ONE_MODEL_AT_A_TIME.
    "integrations/verl_plugin/worker/repairs.py": {"setattr(module)", "setattr(cls)", "delattr(cls)"},
    # These adapt the transformers model that they are given. The index has them as PASSES.
    "models/passes/attention.py": {"self._config._attn_implementation", "decoder.register_forward_pre_hook"},
    "models/passes/recurrence.py": {
        "setattr(self._owner)",
        "layer.register_forward_pre_hook",
        "layer.register_forward_hook",
        "decoder_layer.register_forward_pre_hook",
    },
    "models/passes/response_head.py": {"self._module.forward"},
    # The CPU back end's index has this as PYAV_READER.
    "models/media.py": {"vision_process.FORCE_QWENVL_VIDEO_READER", "vision_process.VIDEO_READER_BACKENDS[]"},
    # These change objects that they made themselves, and that no host sees.
    "models/cpu/generation.py": {"copied.layers", "setattr(layer)"},
    "integrations/think_block.py": {"tokenizer.chat_template"},
    "teachers/translation.py": {"self._encoder.post_processor"},
    "models/turns.py": {"tokenizer.chat_template"},
    "toolkit/export.py": {"model.generation_config"},
    "toolkit/generate/local_model.py": {"model.generation_config"},
    # This registers the user's reward file as a module.
    "rewards/reward_function.py": {"sys.modules[]"},
    # This changes SymPy, in a process that runs no host.
    "tasks/maths/expressions.py": {"sympy_parser.eval_expr"},
}


def find_own_attributes(trees):
    """Return the names of the fields and attributes that our classes declare."""
    names = set()
    for cls in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        fields = [node for line in cls.body if isinstance(line, ast.Assign | ast.AnnAssign) for node in ast.walk(line)]
        names |= {node.id for node in fields if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        stores = [node for node in ast.walk(cls) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
        names |= {node.attr for node in stores if ast.unparse(node.value) == "self"}
    return names


def find_patched_names():
    keywords = [node for name in INDEXES for node in ast.walk(FILES[name]) if isinstance(node, ast.keyword)]
    members = [node for keyword in keywords if keyword.arg == "members" for node in ast.walk(keyword)]
    return {node.value for node in members if isinstance(node, ast.Constant)}


OWN_ATTRIBUTES = {name for name in find_own_attributes(FILES.values()) - find_patched_names() if name[0] != "_"}


def describe_change(node):
    """Return how a node changes an object that may not be ours, or None if it does not."""
    if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        text = ast.unparse(node)
        is_ours = ast.unparse(node.value) == "self" or node.attr in OWN_ATTRIBUTES
        return None if is_ours or HOST_DATA.fullmatch(text) or NO_HOST.fullmatch(text) else text
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        is_namespace = re.fullmatch(
            r"vars\((?!self\)).*|.*\.__dict__|sys\.modules|\w+\.[A-Z_]+", ast.unparse(node.value)
        )
        return f"{ast.unparse(node.value)}[]" if is_namespace else None
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func)
        if re.fullmatch(r"setattr|delattr|.*\.__setattr__|.*\.__delattr__", function):
            owner = ast.unparse(node.args[0])
            return None if owner == "self" or HOST_DATA.fullmatch(owner) else f"{function}({owner})"
        edits_namespace = re.fullmatch(r"(vars\((?!self\)).*|.*\.__dict__)\.(update|pop|setdefault|clear)", function)
        return (
            function
            if edits_namespace or re.fullmatch(r".*\.register_\w*(forward|backward)\w*_hook", function)
            else None
        )
    if isinstance(node, ast.Import | ast.ImportFrom):
        text = ast.unparse(node)
        return text if re.search(r"\b(wrapt|mock)\b", text) else None
    return None


def find_changes(tree):
    return set(filter(None, map(describe_change, ast.walk(tree))))


def test_nothing_changes_a_host_s_objects_but_through_a_patch():
    checked = FILES.keys() - {"integrations/patching.py"}
    changes = {name: find_changes(FILES[name]) - ALLOWED.get(name, set()) for name in checked}
    assert {name: found for name, found in changes.items() if found} == {}


@pytest.mark.parametrize(
    "statement",
    [
        "engine.forward_step = ours",
        "self._stock, self.engine.optimizer_step = self.engine.optimizer_step, ours",
        "actor.optimizer_step = ours",
        "self.engine.anything += 1",
        "del trainer.fit",
        "setattr(engine, name, ours)",
        "vars(module)['validate_config'] = ours",
        "vars(module).update(load=ours)",
        "module.__dict__['load'] = ours",
        "module.REGISTRY['name'] = ours",
        "model.register_forward_pre_hook(ours)",
        "import wrapt",
        "from unittest import mock",
        "from unittest.mock import patch",
    ],
)
def test_each_way_around_the_index_is_found(statement):
    assert find_changes(ast.parse(statement))


def test_patches_are_declared_in_the_indexes_alone_and_each_is_used():
    calls = {name: [node for node in ast.walk(tree) if isinstance(node, ast.Call)] for name, tree in FILES.items()}
    declaring = {name for name in FILES if any(ast.unparse(call.func) == "Patch" for call in calls[name])}
    assert declaring <= set(INDEXES)
    unused = set()
    for index in declaring:
        package = index.removesuffix("patches.py")
        used = {word for name in FILES if name.startswith(package) for call in calls[name] for word in _words(call)}
        declared = [line.targets[0].id for line in FILES[index].body if isinstance(line, ast.Assign)]
        unused |= {f"{index}: {name}" for name in declared if name[0] != "_" and name not in used}
    assert unused == set()


def _words(call):
    return re.findall(r"\w+", " ".join(map(ast.unparse, [call.func, *call.args])))


PATCH = Patch(target="json:JSONDecoder", members=("step", "size"), reason="A test needs it.", remove_when="Never.")


def test_wrappers_nest_and_get_the_function_that_they_replace():
    engine = SimpleNamespace(step=lambda text: f"stock({text})")
    PATCH.wrap(engine, step=lambda stock, text: f"first({stock(text)})")
    PATCH.wrap(engine, step=lambda stock, text: f"second({stock(text)})")
    assert engine.step(text="x") == "second(first(stock(x)))"


def test_a_block_that_fails_still_restores_old_members_and_removes_new_ones():
    engine = SimpleNamespace(step=1)
    with pytest.raises(KeyError, match=r"\(2, 3\)"), PATCH.during(engine, step=2, size=3):
        raise KeyError((engine.step, engine.size))
    assert vars(engine) == {"step": 1}


@pytest.mark.parametrize("method", [PATCH.set, PATCH.wrap, PATCH.during])
def test_a_patch_refuses_a_member_that_it_does_not_list(method):
    engine = SimpleNamespace(other=len)
    with pytest.raises(ValueError, match=r"may not change \['other'\]"), method(engine, other=print):
        pass
    assert engine.other is len
