"""From nested YAML to nested dataclasses, with errors that give a key's whole path."""

import dataclasses
import functools
import logging
import re
import typing
from collections.abc import Mapping
from typing import Any

from ...utils.errors import MatineeError, brief, unknown
from ...utils.settings import check, hints
from ...utils.words import Bare, is_nothing, kinds, meaning
from ...utils.yaml_files import underscored
from .sections import HOMES, Lenient

log = logging.getLogger(__name__)

# Left blank, these switch off what the defaults have. Any other blank key changes nothing.
_OPTIONAL = ("memory", "init_path", "self_play", "behavioral_cloning")


def read[Section](kind: type[Section], content: Any, path: str = "") -> Section:
    values = read_keys(hints(typing.cast(type, kind)), content, path, issubclass(kind, Lenient))
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        is_needed = field.default is field.default_factory is dataclasses.MISSING
        if is_needed and field.name not in values:
            raise MatineeError(f"{path} needs the key {field.name}.")
    return kind(**values)


def read_keys(
    known: Mapping[str, Any], content: Any, path: str, is_lenient: bool = False
) -> dict[str, Any]:
    """A key without a value counts as absent."""
    values, where = {}, path or "the configuration"
    for key, value in underscored(mapping(content, path), where).items():
        if key in known:
            inner = f"{path}.{key}".lstrip(".")
            if not is_nothing(value) or meaning(value, known[key], inner) is not None:
                values[key] = read_value(known[key], value, inner)
            continue
        error = unknown(f"key in {where}:", key, known)
        if key in HOMES and not where.endswith(HOMES[key]):
            error = MatineeError(f"The key {key} belongs under {HOMES[key]}, not in {where}.")
        if not is_lenient:
            raise error
        log.warning("%s It is ignored, as in ML-Agents.", error)
    return values


def read_value(hint: Any, value: Any, path: str) -> Any:
    allowed = kinds(hint)
    if hint is Any:
        return value
    if dict in allowed:
        return mapping(value, path)
    if tuple in allowed and allowed[tuple][-1] is ...:
        if not isinstance(value, list):
            raise MatineeError(f"{path} should be a list, with a dash before each entry.")
        return tuple(read_value(allowed[tuple][0], x, f"{path}[{i}]") for i, x in enumerate(value))
    for part in allowed:
        if isinstance(part, type) and dataclasses.is_dataclass(part):
            return read(part, value, path)
    if isinstance(value, Bare) and allowed.keys() & {int, float}:
        value = _older_number(value, path)
    return check(path, meaning(value, hint, path), hint)


def mapping(content: Any, path: str) -> dict[str, Any]:
    if is_nothing(content):
        return {}
    if not isinstance(content, Mapping):
        raise MatineeError(
            f"{path} should hold indented lines of `key: value`, not {brief(content)}."
        )
    return {str(key): value for key, value in content.items()}


def merged(base: Any, changes: Any) -> Any:
    """`changes` laid over `base`, at every depth."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    result = underscored(base, "The configuration")
    for key, value in underscored(changes, "The configuration").items():
        if value != "" or key in _OPTIONAL or key not in result:
            result[key] = merged(result.get(key), value)
    return result


def _older_number(text: Bare, path: str) -> Any:
    """The numbers of YAML 1.1, which ML-Agents reads, that YAML 1.2 has not."""
    if re.fullmatch(r"0[0-7]{1,20}", text) and int(text, 8) != int(text):
        raise MatineeError(
            f"{path} is {text}, which ML-Agents takes for the octal number {int(text, 8)}. "
            f"Write {int(text, 8)} or {int(text)}."
        )
    if re.fullmatch(r"[1-9]\d{0,8}(:[0-5]?\d){1,3}", text):  # 1:30 is 90
        return functools.reduce(lambda total, part: 60 * total + int(part), text.split(":"), 0)
    return text
