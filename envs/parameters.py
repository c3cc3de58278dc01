"""Environment parameters: numbers that training sets in a simulator, or ranges to draw from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from annotated_types import Interval, MinLen

from ..utils.errors import MatineeError, brief
from ..utils.settings import NonNegative, Settings, check, hints

if TYPE_CHECKING:  # `--help` reads these classes, and must be quick
    from numpy.random import Generator

Int32 = Annotated[int, Interval(ge=-(2**31), lt=2**31)]


@dataclass(frozen=True, kw_only=True)
class Sampler(Settings, ABC):
    """A parameter that is drawn at random.

    Host lanes draw it once for each episode, and a Unity game each time that it reads it.
    """

    seed: Int32 | None = None
    """By default the draws follow from the environment's seed and the parameter's name. This seed
    replaces both in a Unity game, and the name in host lanes, so that lanes still differ."""

    @abstractmethod
    def draw(self, generator: Generator) -> float:
        """One value."""


@dataclass(frozen=True, kw_only=True)
class Uniform(Sampler):
    """Equally likely anywhere from `low` to `high`, as in `Uniform(low=0.5, high=2)`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_interval(self.low, self.high)

    def draw(self, generator: Generator) -> float:
        return generator.uniform(self.low, self.high)


@dataclass(frozen=True, kw_only=True)
class Gaussian(Sampler):
    """Normally distributed, as in `Gaussian(mean=9.8, std=0.5)`."""

    mean: float
    std: NonNegative

    def draw(self, generator: Generator) -> float:
        return generator.normal(self.mean, self.std)


@dataclass(frozen=True, kw_only=True)
class MultiRange(Sampler):
    """Uniform over several intervals, each picked in proportion to its width.

    `MultiRange(intervals=[(0, 1), (5, 8)])` falls between 5 and 8 three times out of four.
    """

    intervals: Annotated[tuple[tuple[float, float], ...], MinLen(1)]

    def __post_init__(self) -> None:
        super().__post_init__()
        for low, high in self.intervals:
            _check_interval(low, high)

    def draw(self, generator: Generator) -> float:
        widths = [high - low for low, high in self.intervals]
        shares = [x / sum(widths) for x in widths] if any(widths) else None  # or all are points
        return generator.uniform(*self.intervals[generator.choice(len(widths), p=shares)])


Parameter = float | Uniform | Gaussian | MultiRange
SAMPLERS = Uniform, Gaussian, MultiRange


def as_parameter(name: str, value: Any) -> Parameter:
    """A number or a sampler. In a file, a sampler is a mapping, such as {low: 1, high: 2}."""
    if isinstance(value, Mapping):
        for kind in SAMPLERS:
            if value.keys() & (hints(kind).keys() - {"seed"}):
                if lacking := hints(kind).keys() - {"seed", *value}:
                    raise MatineeError(f"The sampler of {name} needs {min(lacking)} too.")
                return kind(**value)
        raise MatineeError(
            f"The setting {name} cannot be {brief(value)}: a sampler has low and high, mean and "
            "std, or intervals."
        )
    return value if isinstance(value, SAMPLERS) else check(name, value, int | float)


def _check_interval(low: float, high: float) -> None:
    if low > high:
        raise MatineeError(f"A sampler's interval cannot run from {low} down to {high}.")
