"""Compares two expressions with math-verify, and keeps from it what it is known to misread.

Only `symbolic_server` imports this module. math-verify's own `parse` is not used, because it cuts off what it takes for
a unit, and falls back on a part of an answer that it cannot read whole.
"""

import ast
import operator
import re
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from sympy.parsing import sympy_parser

_NORMALISATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none", equations=False
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_MISREAD = re.compile(
    r"""['"]|\\l?dots|\\approx|(?<![\w{])[0-9]+ ?_"""  # The library drops a prime, dots, a rounded value or a base.
    r"|(?<![0-9.^_])(?<!frac)(?<!frac )(?<!sqrt)[0-9.]+ [0-9]|\.[0-9]*\."  # It adds or multiplies numbers in a row,
    r"|(?:\\text\{[^{}]*\}|(?<![\w\\])[A-Za-z]+) ?[0-9]"  # multiplies out `5 ft 6 in`,
    r"|:[^:]*:"  # and divides a ratio of three.
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<![\w.])([0-9]+\.[0-9]+)[eE]([-+]?[0-9]+)", r"(\1\\cdot 10^{\2})"),
        (r"(?<![\w.^}])([0-9]+) ?(\\frac\{[0-9]+\}\{[0-9]+\})", r"(\1+\2)"),  # a mixed number
        # It would read `2(3)` as a mixed number too.
        (r"((?<![\w^])(?<!\^\{)[0-9]+|\)) ?(?=\( ?(?:[0-9]|\\frac)|\{[0-9]|\\frac)", r"\1\\cdot "),
        (r"\) ?(?=[0-9])", r")\\cdot "),
        (r"([0-9.]+) ?%", r"\\frac{\1}{100}"),
        (r"(\\(?:sin|cos|tan|cot|sec|csc) ?\(?)([0-9.]+)\^\\circ", r"\1(\\frac{\2\\pi}{180})"),
    )
]
_DIGITS = 60  # to which two numbers are computed, where their exact values do not settle it
_ATOMS = ("Integer", "Float", "Symbol")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def are_equal(truth_text: str, answer_text: str, decimals: int | None) -> bool:
    try:
        truth, answer = _parse(truth_text), _parse(answer_text)
        if decimals is not None:
            return bool(abs(sympy.N(truth - answer, _DIGITS)) * 10**decimals * 2 <= 1)
        if isinstance(truth, sympy.Symbol) and isinstance(answer, sympy.Symbol):
            return truth.name == answer.name  # math-verify takes \Omega for \omega.
        if (verdict := _compare_numbers(truth, answer)) is not None:
            return verdict
        return bool(math_verify.verify(truth, answer, numeric_precision=_DIGITS, timeout_seconds=None))
    except MemoryError:
        raise
    except Exception:  # The parser raises plain exceptions on what it cannot read.
        return False


def forbid_eval() -> None:
    """Replace SymPy's `eval`, which math-verify calls for numbers and SymPy calls for its own constants."""
    sympy_parser.eval_expr = lambda code, *_: _read_arithmetic(ast.parse(code, mode="eval").body)


def _parse(text: str) -> Any:
    """Return the expression, with exact fractions for its decimals. math-verify would round those to six places."""
    if _MISREAD.search(text):
        raise ValueError(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    is_complex = math_verify.grader.should_treat_as_complex(text)
    value = latex2sympy(text, None, not is_complex, False, _NORMALISATION, _CONVERSION)
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)}
    exact |= {symbol: sympy.I for symbol in value.free_symbols if str(symbol) == "i"}
    return value.xreplace(exact) if exact else value


def _compare_numbers(truth: Any, answer: Any) -> bool | None:
    """Compare two numbers relative to their size. math-verify takes any two small numbers for equal."""
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in (truth, answer)):
        return None
    truth, answer = truth.doit(), answer.doit()
    if truth == answer or (truth.is_Rational and answer.is_Rational):
        return bool(truth == answer)
    if truth.is_zero or answer.is_zero:
        return bool(sympy.simplify(truth - answer).is_zero)
    ratio = sympy.N(answer / truth - 1, _DIGITS)
    return bool(ratio.is_finite and abs(ratio) < sympy.Rational(1, 10**_DIGITS))


def _read_arithmetic(node: ast.expr) -> Any:
    """Evaluate plain arithmetic, such as `Integer(1)/Integer(2)`, and refuse any other code."""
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
