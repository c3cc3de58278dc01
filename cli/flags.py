"""Flags from settings classes. They only collect values, which the settings then validate."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import itertools
import textwrap
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..utils.errors import MatineeError, unknown
from ..utils.settings import hints
from .program import COMMANDS


class Parser(argparse.ArgumentParser):
    """Flags that were not given are absent from the result, so that they override nothing."""

    def __init__(self, command: str, **options: Any) -> None:
        options |= {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
        summary = COMMANDS[command]
        super().__init__(f"matinee {command}", description=f"{summary.capitalize()}.", **options)
        self._flags: list[str] = []

    def add_settings(self, title: str, kind: type, names: Collection[str] | None = None) -> None:
        group, docs = self.add_argument_group(title), field_docs(kind)
        for field in dataclasses.fields(kind):
            if names is not None and field.name not in names:
                continue
            hint, flag = hints(kind)[field.name], f"--{field.name.replace('_', '-')}"
            is_open = field.default in (None, dataclasses.MISSING, ()) or names is not None
            text = docs.get(field.name, "") + ("" if is_open else f" Default: {field.default}.")
            group.add_argument(flag, help=text.replace("%", "%%"), **_how_to_read(hint))
            self._flags.append(flag)

    def add_agent_flag(self) -> None:
        self.add_argument(
            "--agent",
            type=import_object,
            metavar="MODULE:OBJECT",
            help="an agent, or an agent class, of your own",
        )

    def read(
        self, arguments: Sequence[str], misplaced: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """The flags by name. `misplaced` says why some settings are not flags here."""
        given, rest = self.parse_known_intermixed_args(arguments)
        if rest and rest[0].startswith("--") and self._flags:
            flag = rest[0].partition("=")[0]
            if reason := (misplaced or {}).get(name := flag[2:].replace("-", "_")):
                raise MatineeError(f"{name} {reason}.")
            raise unknown("flag", flag, self._flags)
        if rest:
            self.error(f"{rest[0]!r} is not expected")
        return vars(given)

    def error(self, message: str) -> NoReturn:
        raise MatineeError(f"{message}. See `{self.prog} --help`.")


def field_docs(kind: type) -> dict[str, str]:
    """The string that stands under each field of a dataclass or of its bases."""
    docs = {}
    for base in reversed([base for base in kind.__mro__ if dataclasses.is_dataclass(base)]):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docs[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return docs


def import_object(name: str) -> Any:
    module, colon, attribute = name.partition(":")
    if not (module and colon and attribute):
        raise MatineeError(f"--agent takes module:object, such as my_script:agent, not {name!r}.")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ModuleNotFoundError, AttributeError) as error:
        raise MatineeError(f"Cannot find the agent {name}: {error}.") from error


class _Items(argparse.Action):
    """64 64, 64,64 or [64, 64]."""

    def __call__(self, _: Any, namespace: Any, words: Any, __: Any = None) -> None:
        text = ", ".join(word.strip(",") for word in words)
        items = _value(text if text.startswith("[") else f"[{text}]")
        setattr(namespace, self.dest, [str(x) for x in items] if self.const is str else items)


class _Pairs(argparse.Action):
    """a=1 b=2, or {a: 1, b: 2}."""

    def __call__(self, _: Any, namespace: Any, words: Any, __: Any = None) -> None:
        pairs = vars(namespace).setdefault(self.dest, {})
        for word in words:
            key, equals, text = word.partition("=")
            if word.startswith("{") and isinstance(mapping := _value(word), dict):
                pairs |= mapping
            elif not equals:
                raise MatineeError(f"{self.option_strings[0]} takes KEY=VALUE, not {word!r}.")
            elif self.const is tuple:
                pairs[key] = _value(f"[{text.strip('[]')}]")
            else:
                pairs[key] = _value(text) if self.const is Any else text


def _how_to_read(hint: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    for part in (hint, *typing.get_args(hint)):
        origin, inner = typing.get_origin(part), typing.get_args(part)
        if origin is tuple:
            return {"action": _Items, "nargs": "*", "const": inner[0], "metavar": "X"}
        if origin is dict:
            value = typing.get_origin(inner[1]) or inner[1]
            return {"action": _Pairs, "nargs": "*", "const": value, "metavar": "KEY=X"}
        if origin is typing.Literal:
            return {"metavar": "|".join(inner)}
        if part in (Path, str):
            return {"metavar": "DIR" if part is Path else "TEXT"}
    return {"type": _value, "metavar": "X"}


def _value(text: str) -> Any:
    """A flag's value means what it would in a config file."""
    from ruamel.yaml import YAML, YAMLError

    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:
        raise MatineeError(f"Cannot read the value {text!r}: {error}") from error
