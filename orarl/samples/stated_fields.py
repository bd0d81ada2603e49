"""Reads the fields whose meaning the user states, by a path such as `answers.text.0` or by a Jinja template."""

import re
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orarl.errors import NeedsSetting, OraRLError, excerpt
from orarl.samples.records import Values, field_name, is_empty
from orarl.tasks.annotations import plain, read_annotation

_ABSENT = object()


def follow(value: Any, path: str) -> Any:
    """Return what a path leads to. A name applies to each item of a list, and a table's cell may spell a record."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = read_annotation(value)
    step, _, rest = path.partition(".")
    if isinstance(value, dict):
        fields = {field_name(str(name)): item for name, item in value.items()} | value
        if path in fields or field_name(path) in fields:  # A column's own name may have a point.
            return fields.get(path, fields.get(field_name(path)))
        value = fields.get(step, fields.get(field_name(step), _ABSENT))
    elif isinstance(value, list) and re.fullmatch("-?[0-9]{1,9}", step):
        value = value[int(step)] if -len(value) <= int(step) < len(value) else _ABSENT
    elif isinstance(value, list):
        return [found for item in value if (found := follow(item, path)) is not _ABSENT] or _ABSENT
    else:
        return _ABSENT
    return follow(value, rest) if rest else value


class _Missing(jinja2.StrictUndefined):
    def __bool__(self) -> bool:  # type: ignore[override]
        return False  # so that `{% if hint %}` can ask whether a record has the field


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read `{{a.values}}` as a path does, and not as Python's method."""
        found = follow(obj, attribute)
        return super().getattr(obj, attribute) if found is _ABSENT else found


_SANDBOX = _Sandbox(undefined=_Missing)


class StatedFields:
    def __init__(self, fields: Mapping[str, str], templates: Mapping[str, str | None]) -> None:
        """Both map our names to the file's. One of `fields` is a template if it has Jinja's braces, or else a path."""
        self.paths = {field_name(ours): path for ours, path in fields.items() if not re.search("{[{%]", path)}
        texts = {field_name(ours): text for ours, text in fields.items() if field_name(ours) not in self.paths}
        texts |= {ours: text for ours, text in templates.items() if text is not None}
        try:
            self._templates = {ours: _SANDBOX.from_string(text) for ours, text in texts.items()}
        except jinja2.TemplateError as error:
            raise OraRLError(f"A template of {excerpt(list(texts.values()))} is not valid Jinja: {error}") from None
        self.variables = {o: jinja2.meta.find_undeclared_variables(_SANDBOX.parse(t)) for o, t in texts.items()}
        self.names = {*self.paths, *texts}
        self.wanted = {*self.paths.values(), *(set().union(*self.variables.values()) - self.paths.keys())}
        self.columns = {field_name(name) for path in self.wanted for name in (path, path.partition(".")[0])}

    def read(self, fields: dict[str, Any]) -> Values:
        """Return the stated fields of a record, without the empty ones. Its own text is never read as a template."""
        values = {ours: found for ours, path in self.paths.items() if (found := follow(fields, path)) is not _ABSENT}
        for ours, template in self._templates.items():
            known = {name: values.get(name, follow(fields, name)) for name in self.variables[ours]}
            known = {name: plain(item) for name, item in known.items() if item == "" or _is_filled(item)}
            try:
                text = template.render(known)
            except Exception as error:  # Its expressions may raise anything.
                raise NeedsSetting(f"the template of its {ours} failed: {error}. {list_fields(fields)}.") from None
            values[ours] = text if not known or any(item != "" for item in known.values()) else ""
        return {ours: value for ours, value in values.items() if _is_filled(value)}


def has_path(fields: Any, path: str) -> bool:
    return isinstance(fields, dict) and follow(fields, path) is not _ABSENT


def list_fields(fields: Values) -> str:
    names = ", ".join(name for name in fields if not name.startswith("orarl_"))
    return f"Its fields are {names if len(names) < 500 else f'{names[:500]} and more'}"


def _is_filled(value: Any) -> bool:
    return value is not _ABSENT and not is_empty(value)
