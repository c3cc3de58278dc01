"""The flags of mlagents-learn, as values that override the configuration file."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from ...utils.settings import hints
from ..flags import Parser, field_docs
from .sections import Config

_SECTIONS = ("checkpoint_settings", "env_settings", "engine_settings", "torch_settings")
_RENAMED = {
    "env_path": "env",
    "device": "torch_device",
    "load_model": "load",
    "train_model": "train",
}
_SWITCHES = {
    "deterministic": "Act with the likeliest action, in every behaviour.",
    "debug": "Print the resolved configuration.",
    "torch": "No effect.",
    "tensorflow": "No effect.",
}


def read_flags(arguments: list[str]) -> tuple[Path | None, dict[str, Any]]:
    """The file's path, and the given flags in the file's own structure."""
    parser = Parser("learn", usage="%(prog)s [CONFIG.yaml] [flags]", allow_abbrev=True)
    parser.add_argument("config", nargs="?", default=None, metavar="CONFIG.yaml")
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    for section in _SECTIONS:
        kind = hints(Config)[section]
        group, docs = parser.add_argument_group(section), field_docs(kind)
        for field in dataclasses.fields(kind):
            how: dict[str, Any] = {"metavar": "X", "help": docs[field.name]}
            if field.default is False:
                how = {"action": "store_true", "help": docs[field.name]}
            elif field.default == ():
                how["nargs"] = "*"
            elif field.default is not None:
                how["help"] += f" Default: {field.default}."
            flag = _RENAMED.get(field.name, field.name).replace("_", "-")
            group.add_argument(f"--{flag}", dest=f"{section}.{field.name}", **how)

    ends = (n for n, word in enumerate(arguments) if re.fullmatch("--env[-_]a(r|rg|rgs)?", word))
    end = next(ends, len(arguments))
    given = parser.read(arguments[:end])
    if arguments[end:]:
        given["env_settings.env_args"] = arguments[end + 1 :]
    overrides = {name: True for name in ("debug", "deterministic") if name in given}
    sections: dict[str, Any] = {section: {} for section in _SECTIONS}
    for name, value in given.items():
        section, _, key = name.partition(".")
        if key:
            sections[section][key] = value
    return given["config"] and Path(given["config"]), overrides | sections
