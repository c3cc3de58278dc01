"""Reads and writes YAML."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from .errors import MatineeError


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = YAML(typ="safe", pure=True).load(path.read_bytes())
    except OSError as error:
        raise MatineeError(f"Cannot read {path}: {error.strerror}.") from error
    except (YAMLError, ValueError) as error:
        raise MatineeError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict | None):
        raise MatineeError(f"{path} should hold lines such as `learning_rate: 3e-4`.")
    return content or {}


def as_yaml(content: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.representer.sort_base_mapping_type_on_output = None, False
    yaml.dump(dict(content), text)
    return text.getvalue()
