"""The base of all settings, so that flags, files and Python share one validation."""

import dataclasses
import functools
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Self

from annotated_types import Ge, Gt, Interval

from .errors import MatineeError, unknown

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]

# Marks a number that may be a traced value, and so may differ between the seeds of one program.
SWEEPABLE = "sweepable"

_RANGE_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen dataclass whose fields are checked against, and converted to, their annotations."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        for name in given:
            if name not in hints(cls):
                raise unknown("setting", name, hints(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            object.__setattr__(self, name, check(name, getattr(self, name), hint))


def hints(kind: type) -> dict[str, Any]:
    """The annotation of each field of a dataclass."""
    return _hints(kind)


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    annotations = typing.get_type_hints(kind, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(kind)}


def check(name: str, value: Any, hint: Any) -> Any:
    """`value` converted to the type `hint`, or an error that names the setting and its range."""
    import pydantic

    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if isinstance(value, str) and value in ("none", "None") and _allows_none(hint):
        return None
    try:
        result = _adapter(hint).validate_python(value)
    except pydantic.ValidationError as error:
        problems = error.errors()
        out_of_range = [p for p in problems if _RANGE_WORDS.keys() & p.get("ctx", {})]
        reason = (out_of_range or problems)[0]["msg"].replace("Input", "it", 1)
        limits = " and ".join(_limits(hint))
        span = f" Its range: {limits}." if limits else ""
        raise MatineeError(f"The setting {name} cannot be {value!r}: {reason}.{span}") from None
    pairs = (
        zip(value, result, strict=True) if isinstance(value, list | tuple) else [(value, result)]
    )
    if any(isinstance(given, bool) and not isinstance(read, bool) for given, read in pairs):
        raise MatineeError(f"The setting {name} cannot be {value!r}: it should be a number.")
    return result


@functools.cache
def _adapter(hint: Any) -> Any:
    import pydantic

    config = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return pydantic.TypeAdapter(hint, config=config)


def _allows_none(hint: Any) -> bool:
    return hint in (Any, type(None)) or any(map(_allows_none, _alternatives(hint)))


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return () if typing.get_origin(hint) in (dict, tuple) else typing.get_args(hint)


def _limits(hint: Any) -> list[str]:
    own = [
        f"{words} {getattr(hint, bound)}"
        for bound, words in _RANGE_WORDS.items()
        if getattr(hint, bound, None) is not None
    ]
    return own + [limit for part in typing.get_args(hint) for limit in _limits(part)]
