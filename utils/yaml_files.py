"""YAML files: those that a run stores are read exactly, and those of people as they were meant."""

import collections
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from .errors import MatineeError, brief
from .settings import check
from .words import is_plain_text, meaning
from .yaml_text import explained, limited_events, parse

# In KiB. A run may have recorded large arguments that its environment was given in Python.
_MOST_TYPED, _MOST_STORED = 256, 16 * 1024


def read_yaml(path: Path) -> dict[str, Any]:
    """A file that `as_yaml` wrote. It is YAML 1.2, in which an unquoted `no` is text."""
    return from_yaml(_read_text(path, _MOST_STORED), path)


def from_yaml(text: str, path: Path) -> dict[str, Any]:
    """The inverse of `as_yaml`. `path` names the text in errors."""
    collections.deque(limited_events(text, str(path)), maxlen=0)
    try:
        content = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError, LookupError) as error:
        raise explained(error, text, str(path)) from None
    return _settings(content, path)


def read_user_yaml(path: Path, hints: Mapping[str, Any]) -> dict[str, Any]:
    """A file of settings that a person wrote. `hints` has the type of each that is known."""
    typed = underscored(read_as_typed(path), str(path))
    settings = {name: meaning(x, hints.get(name, Any), name) for name, x in typed.items()}
    for name, value in settings.items():  # here it is quick, since JAX is not imported yet
        if name in hints and not isinstance(value, dict):  # a mapping may stand for code
            check(name, value, hints[name])
    return settings


def read_as_typed(path: Path, last_wins: bool = False) -> dict[str, Any]:
    """A person's file, with the values still to be given their `meaning`."""
    return _settings(parse(_read_text(path, _MOST_TYPED), str(path), last_wins), path)


def underscored(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A setting may be spelled as its flag is."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        if result.setdefault(name := key.lstrip("-").replace("-", "_"), value) != value:
            raise MatineeError(f"{source} has the duplicate key {brief(name)}. Keep one.")
    return result


def as_yaml(content: Mapping[str, Any]) -> str:
    """Both readers give `content` back."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, None, 2**31
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(content), text)
    return text.getvalue().replace("\xa0", r"\_")


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        style = None if is_plain_text(text) else "'" if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def _read_text(path: Path, most_kib: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_kib * 1024 + 1)
        if len(data) > most_kib * 1024:
            raise MatineeError(f"{path} is larger than the {most_kib:,} KiB that it may be.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise MatineeError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise MatineeError(f"Cannot read {path}: {error}. Save it as UTF-8 text.") from error


def _settings(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict | None):
        raise MatineeError(
            f"{path} should hold lines such as `learning_rate: 3e-4`, with a colon and a space."
        )
    return content or {}
