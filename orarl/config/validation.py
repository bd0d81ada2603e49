"""The types of single settings, and their validation with pydantic, each with the words of its error."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError, WrapValidator
from pydantic_core import ErrorDetails, PydanticCustomError

from orarl.errors import OraRLError, excerpt, suggest

PREFIX = "algorithm.orarl"


def must(requirement: str, hint: str = "") -> WrapValidator:
    """Return the annotation that words a type's errors as "KEY must `requirement`, not VALUE. `hint`"."""
    return _worded(lambda value: f"must {requirement}, not {excerpt(value)}. {hint}".strip())


def suggest_among(literal: Any) -> WrapValidator:
    """Return the annotation that answers a wrong value with the nearest choice of a Literal type."""
    return _worded(lambda value: f"cannot be {excerpt(value)}. {suggest(_as_name(value), get_args(literal))}")


def _as_name(value: Any) -> str:
    return value if isinstance(value, str) else excerpt(value)


def _worded(describe: Callable[[Any], str]) -> WrapValidator:
    def reword(value: Any, validate_type: Any) -> Any:
        is_numpy_scalar = getattr(value, "shape", None) == ()
        try:
            return validate_type(value.item() if is_numpy_scalar else value)
        except ValidationError:
            raise PydanticCustomError("worded", "{message}", {"message": describe(value)}) from None

    return WrapValidator(reword)


# A validator is built at its first use, because every run of verl imports the settings.
adapter_for = functools.cache(TypeAdapter)


def validate(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or raise an OraRLError that starts with `name`."""
    try:
        return adapter_for(annotation).validate_python(value)
    except ValidationError as error:
        raise OraRLError(describe_problem(name, error.errors()[0])) from None


def describe_problem(name: str, problem: ErrorDetails) -> str:
    """Return one of pydantic's errors about the value `name` as a sentence that starts with the full key."""
    key = ".".join(map(str, [name, *problem["loc"]]))
    if problem["type"] == "value_error":  # A record's own check failed, and its message starts with a field.
        return f"{key}.{problem['ctx']['error']}"
    return f"{key} {problem['msg']}"


@dataclass(frozen=True)
class Validated:
    """The base of the frozen dataclasses whose fields are validated against their annotations."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, validate(field.name, getattr(self, field.name), field.type))


# The types are strict, so that neither `true` nor a text passes for a number.
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
NonNegative = Annotated[Finite, Field(ge=0), must("be a finite number of at least 0")]
Positive = Annotated[Finite, Field(gt=0), must("be a finite number above 0")]
Share = Annotated[Finite, Field(ge=0, le=1), must("be a finite number of at least 0 and at most 1")]
Count = Annotated[int, Field(strict=True, ge=0), must("be a whole number of at least 0")]
PositiveCount = Annotated[int, Field(strict=True, ge=1), must("be a whole number of at least 1")]
Switch = Annotated[bool, Field(strict=True), must("be true or false")]
Text = Annotated[str, Field(strict=True, min_length=1)]
OnePath = Annotated[Text, must("be one path")]
