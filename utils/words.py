"""What a value means as a person typed it. That depends on the type that its place asks for."""

import contextlib
import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from .errors import MatineeError, brief

_NOTHING = ("none", "null", "~", "")
_WORDS = {
    **dict.fromkeys(_NOTHING),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_FACTORS = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_FLOAT32_RANGE = 1.2e-38, 3.4e38
_COMMA_IN_LIST = "a comma parts its items. Write numbers as 1024 or 0.001"


class Bare(str):
    """Text that was typed without quotes, and so may stand for a number, a truth or nothing."""


def meaning(typed: Any, hint: Any, name: str) -> Any:
    """`typed` with each `Bare` in it replaced by what it means in a place of the type `hint`.

    What does not fit that type is left for the settings to refuse.
    """
    allowed = kinds(hint)
    if isinstance(typed, dict):
        keys, values = allowed.get(dict, (Any, Any))
        return {_key(k, keys): meaning(x, values, f"{name}.{k}") for k, x in typed.items()}
    if isinstance(typed, list):
        inner = allowed.get(tuple, (Any,))[0]
        for item in typed[1:] if inner is not str else ():
            if isinstance(item, Bare) and re.match(r"0\d", item):
                raise _refusal(name, typed, _COMMA_IN_LIST)
        return [meaning(item, inner, name) for item in typed]
    is_text = str in allowed or Path in allowed
    if is_text and isinstance(typed, str) and re.search(r"[\x00-\x1f]", typed.rstrip("\n")):
        reason = "between double quotes a backslash is special. Use single quotes"
        raise _refusal(name, typed, reason)
    if not isinstance(typed, Bare):
        return typed
    text = str(typed)
    if Any in allowed:
        return _untyped(text, name)
    is_a_name = text.lower() == "none" and (is_text or Literal in allowed)
    if is_nothing(typed) and (types.NoneType in allowed or not is_a_name):
        return converted(None, hint)
    if bool in allowed:
        return _WORDS.get(text.lower(), text)
    with contextlib.suppress(ValueError):
        return converted(text, hint)
    return text


def converted(value: Any, hint: Any) -> Any:
    """`value` in the form that `hint` asks for, where there is no doubt. Raises a ValueError."""
    allowed = kinds(hint)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if Literal in allowed and (value is False or isinstance(value, str)):
        word = str(value).lower()
        spellings = ("no", "none") if word in ("no", "none", "off", "false") else (word,)
        if choices := [x for x in allowed[Literal] if str(x).lower() in spellings]:
            return choices[0]
    if isinstance(value, str) and value in ("none", "None") and allowed.keys() & {Any, type(None)}:
        return None
    if value is None:
        return {} if list(allowed) == [dict] else None
    if dict in allowed and isinstance(value, Mapping) and allowed[dict][1] is not Any:
        return {key: converted(x, allowed[dict][1]) for key, x in value.items()}
    if tuple in allowed:
        inner = allowed[tuple][0]
        if isinstance(value, str) and inner is not str:
            value = _items(value)
        items = [value] if isinstance(value, str | int | float) else value
        return [converted(x, inner) for x in items] if isinstance(items, list | tuple) else items
    if allowed.keys() - {types.NoneType, Callable} in ({int}, {float}, {int, float}):
        return _number(value, is_whole=float not in allowed)
    return value


def is_nothing(typed: Any) -> bool:
    return typed is None or (isinstance(typed, Bare) and typed.lower() in _NOTHING)


def is_plain_text(text: str) -> bool:
    """Whether it can be written without quotes, for any reader and in any place."""
    return bool(re.fullmatch(r"[A-Za-z/][\w./:-]*(?<!:)", text)) and _scalar(text) is text


def kinds(hint: Any) -> dict[Any, tuple[Any, ...]]:
    """The types that a hint allows, each with its arguments."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, typing.TypeAliasType):
        return kinds(hint.__value__)
    if origin is Annotated:
        return kinds(parts[0])
    if origin is typing.Union:
        return {kind: inner for part in parts for kind, inner in kinds(part).items()}
    return {origin or hint: parts or (Any, Any)}


def _key(key: str, hint: Any) -> Any:
    """Keys are names, such as `on` and `no`. Only a table of the user's own may have numbers."""
    if hint is Any and isinstance(key, Bare):
        value = _scalar(key)
        if key[-1:].isdigit() or key.lower() in ("true", "false", "null"):
            return str(value) if value is key else value
    return str(key)


def _untyped(text: str, name: str) -> Any:
    if re.fullmatch(r"\([-+\d.eE_, ]*\)", text) and "," in text:  # a tuple of Python's
        return meaning([Bare(item) for item in re.findall("[^(), ]+", text)], Any, name)
    first, *rest = re.split(r"[,;#]|\s(?=[\w-]+=)", text, maxsplit=1)
    if rest and first.strip() and not isinstance(_scalar(first.strip()), str):
        reason = "write one value, such as false, 0.5, 1000 or [1, 2], or put text in quotes"
        raise _refusal(name, text, reason)
    return _scalar(text)


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    digits = re.sub(r"(?i)\.(?=inf$|nan$)", "", text.replace("\N{MINUS SIGN}", "-"))
    for read in (int, lambda x: int(x, 0), float):
        with contextlib.suppress(ValueError):
            return read(digits)
    return text


def _items(text: str) -> list[str]:
    if re.search(r",0\d", text):
        raise ValueError(_COMMA_IN_LIST)
    return text.strip("[]()").replace(",", " ").split()


def _number(value: Any, is_whole: bool) -> Any:
    if isinstance(value, str):
        value = _count(value.strip()) if is_whole else _real(value.strip())
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if is_whole:
        return int(value) if isinstance(value, float) and value.is_integer() else value
    least, most = _FLOAT32_RANGE
    is_finite = isinstance(value, int | float) and 0 < abs(value) < math.inf
    if is_finite and not least <= abs(value) <= most:
        raise ValueError(f"a float32 holds sizes from {least} to {most}")
    return value


def _count(text: str) -> Any:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError("that point may mark thousands or decimals. Write it without one")
    if grouped := re.fullmatch(r"[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*", text):
        return _scalar(text.replace(grouped[1], ""))
    if short := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20}|,\d\d?)?) ?([kmbg])", text.lower()):
        return float(Decimal(short[1].replace(",", ".")) * _FACTORS[short[2]])
    return _real(text)


def _real(text: str) -> Any:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError("that comma may mark thousands or decimals. Write 1000 or 1.0")
    number = _scalar(text.replace(",", ".") if re.search(r"\d,\d", text) else text)
    return text if number is None or isinstance(number, str) else number


def _refusal(name: str, value: Any, reason: str) -> MatineeError:
    return MatineeError(f"The setting {name[:200]} cannot be {brief(value)}: {reason}.")
