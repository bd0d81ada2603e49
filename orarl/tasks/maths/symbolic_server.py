"""This process serves `symbolic`. It reads a JSON pair of answers on each line, and writes 1 where they are equal."""

import ast
import json
import logging
import operator
import resource
import signal
import sys
import warnings
from typing import Any

import math_verify
import sympy
from sympy.parsing import sympy_parser

_MEMORY_BYTES = 4 << 30
_ORPHAN_SECONDS = 60  # ends an endless comparison whose parent is gone
_ATOMS = ("Integer", "Float", "Symbol")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _read_arithmetic(node: ast.expr) -> Any:
    """Evaluate plain arithmetic, such as `Integer(1)/Integer(2)`, and refuse any other code.

    This replaces SymPy's `eval`, which math-verify calls for numbers and SymPy calls for its own constants.
    """
    match node:
        case ast.Call(ast.Name(atom), [ast.Constant(value)], []) if atom in _ATOMS:
            return getattr(sympy, atom)(value)
        case ast.Name(name) if isinstance(constant := getattr(sympy, name, None), sympy.Atom):
            return constant
        case ast.UnaryOp(ast.USub(), operand):
            return -_read_arithmetic(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_read_arithmetic(left), _read_arithmetic(right))
    raise ValueError("orarl passes no answer to eval")


def _are_equal(*answers: str) -> bool:
    latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    parsed = [math_verify.parse(rf"\boxed{{{answer}}}", latex, parsing_timeout=None) for answer in answers]
    return bool(math_verify.verify(*parsed, timeout_seconds=None))


def serve() -> None:
    sympy_parser.eval_expr = lambda code, *_: _read_arithmetic(ast.parse(code, mode="eval").body)
    logging.disable()
    warnings.simplefilter("ignore")
    replies = sys.stdout
    sys.stdout = sys.stderr  # What a library prints must not pass for a reply.
    if not _are_equal("(x+1)^2", "x^2+2x+1"):  # this also loads the grammar, which should not count against a limit
        sys.exit(f"math-verify fails on a plain case, with SymPy {sympy.__version__}.")
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.alarm(_ORPHAN_SECONDS)
        print(int(_are_equal(*json.loads(line))), file=replies, flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    serve()
