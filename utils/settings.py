"""The base of all settings, so that flags, files and Python share one validation."""

import dataclasses
import functools
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from annotated_types import Ge, Gt, Interval, MaxLen

from .errors import MatineeError, brief, unknown
from .words import converted

# Compiled programs count in 32 bits.
MOST_COUNT = 2**31 - 1
Count = Annotated[int, Interval(ge=1, le=MOST_COUNT)]
Whole = Annotated[int, Interval(ge=0, le=MOST_COUNT)]
# Steps are counted in Python, and a float64 holds this many exactly.
MOST_STEPS = 10**15
Steps = Annotated[int, Interval(ge=1, le=MOST_STEPS)]
# These are far beyond any use, and keep a slip of the finger from filling the machine.
Size = Annotated[int, Interval(ge=1, le=2**16)]
Rows = Annotated[int, Interval(ge=1, le=2**24)]
MOST_LAYERS = 256
Widths = Annotated[tuple[Size, ...], MaxLen(MOST_LAYERS)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]

# A setting that is chosen when a run starts. Until then it is OPEN, which is None. All code that
# reads it comes later, so its type for that code has no None.
Value = TypeVar("Value")
if TYPE_CHECKING:
    Open = Annotated[Value, "open"]
else:
    Open = Value | None
OPEN: Any = None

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

    try:
        value = converted(value, hint)
        return _adapter(hint).validate_python(value)
    except pydantic.ValidationError as error:
        problems = error.errors()
        out_of_range = [p for p in problems if _RANGE_WORDS.keys() & p.get("ctx", {})]
        reason = (out_of_range or problems)[0]["msg"].replace("Input", "it", 1)
    except ValueError as error:
        reason = str(error)
    limits = " and ".join(_limits(hint))
    span = f" Its range: {limits}." if limits else ""
    raise MatineeError(f"The setting {name} cannot be {brief(value)}: {reason}.{span}")


def laid_over(base: Any, changes: Any) -> Any:
    """`changes` merged into `base`, key by key at every depth."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: laid_over(base.get(key), value) for key, value in changes.items()}}


@functools.cache
def _adapter(hint: Any) -> Any:
    import pydantic

    config = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return pydantic.TypeAdapter(hint, config=config)


def _limits(hint: Any) -> list[str]:
    own = [
        f"{words} {getattr(hint, bound):,}"
        for bound, words in _RANGE_WORDS.items()
        if getattr(hint, bound, None) is not None
    ]
    return own + [limit for part in typing.get_args(hint) for limit in _limits(part)]
