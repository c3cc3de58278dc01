"""From nested YAML to nested dataclasses, with errors that give a key's whole path."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from ...utils.errors import MatineeError, unknown
from ...utils.settings import check, hints

Section = TypeVar("Section")


def read(kind: type[Section], content: Any, path: str = "") -> Section:
    """A key without a value counts as absent."""
    known, values = hints(typing.cast(type, kind)), {}
    for key, value in mapping(content, path).items():
        if key not in known:
            raise unknown(f"key in {path or 'the configuration'}:", key, known)
        if value is not None:
            values[key] = _convert(known[key], value, f"{path}.{key}".lstrip("."))
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        is_needed = field.default is field.default_factory is dataclasses.MISSING
        if is_needed and field.name not in values:
            raise MatineeError(f"{path} needs the key {field.name}.")
    return kind(**values)


def mapping(content: Any, path: str) -> dict[str, Any]:
    if not isinstance(content, Mapping | None):
        raise MatineeError(f"{path} should hold indented lines of `key: value`, not {content!r}.")
    return {str(key): value for key, value in (content or {}).items()}


def merged(base: Any, changes: Any) -> Any:
    """`changes` laid over `base`, at every depth."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: merged(base.get(key), value) for key, value in changes.items()}}


def _convert(hint: Any, value: Any, path: str) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is dict:
        return mapping(value, path)
    if origin is tuple and parts[-1] is ...:
        if not isinstance(value, list):
            raise MatineeError(f"{path} should be a list, with a dash before each entry.")
        return tuple(_convert(parts[0], x, f"{path}[{i}]") for i, x in enumerate(value))
    if hint is Any:
        return value
    for part in (hint, *parts):
        if isinstance(part, type) and dataclasses.is_dataclass(part):
            return read(part, value, path)
        if part is str and not isinstance(value, Mapping | list):
            return str(value)  # a run may be named 7
    return check(path, value, hint)
