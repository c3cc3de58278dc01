"""Environment parameters, and the curricula that change them as a run goes on. Free of JAX."""

import collections
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..envs.parameters import Parameter, as_parameter
from ..utils.errors import MatineeError, unknown
from ..utils.settings import Fraction, Settings, Whole

log = logging.getLogger(__name__)

_USUAL_EPISODES = 20
_SMOOTHING = 0.25


@dataclass(frozen=True, kw_only=True)
class Lesson(Settings):
    """One stage of a parameter's curriculum. Each but the last says when it is complete.

    Example:
        lessons = [Lesson(value=2.0, until_return=-300), Lesson(value=Uniform(low=8, high=12))]
        matinee.train(SAC(), "Pendulum-v1", parameters={"g": lessons})
    """

    value: Any
    """A number, or a sampler such as `Uniform`."""
    until_return: float | None = None
    """It is complete once the mean return of the latest `episodes` is above this."""
    until_progress: Fraction | None = None
    """Or once more than this share of the run's steps have been taken."""
    episodes: Whole | None = None
    """It lasts until at least this many have ended; by default 20 with until_return, else 0."""
    smoothing: bool = False
    """Compare a running average of that mean, which gives each new value a weight of 0.75."""
    reset: bool = False
    """In a Unity game, cut all episodes short when it is complete."""
    policy: str = ""
    """In a run of several policies, the one whose return or progress counts."""
    name: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "value", as_parameter("value", self.value))
        if None not in (self.until_return, self.until_progress):
            raise MatineeError("A lesson takes until_return or until_progress, not both.")
        if self.episodes is None:
            usual = 0 if self.until_return is None else _USUAL_EPISODES
            object.__setattr__(self, "episodes", usual)

    @property
    def ends(self) -> bool:
        return self.until_return is not None or self.until_progress is not None


Parameters = Mapping[str, Parameter | tuple[Lesson, ...]]


def read_parameters(given: Mapping[str, Any]) -> Parameters:
    """The `parameters` setting, in which a mapping may stand for a sampler or a `Lesson`."""

    def read(name: str, value: Any) -> Parameter | tuple[Lesson, ...]:
        if not isinstance(value, list | tuple):
            return as_parameter(f"parameters.{name}", value)
        if not value or not all(isinstance(x, Lesson) or "value" in _keys(x) for x in value):
            raise MatineeError(
                f"The curriculum of {name} should be a list of lessons, such as "
                "[Lesson(value=1, until_return=100), Lesson(value=2)]."
            )
        lessons = tuple(x if isinstance(x, Lesson) else Lesson(**x) for x in value)
        if [lesson.ends for lesson in lessons] != [True] * (len(lessons) - 1) + [False]:
            raise MatineeError(
                f"Each lesson of {name} needs until_return or until_progress, except the last, "
                "which takes neither."
            )
        return lessons

    return {name: read(name, value) for name, value in given.items()}


def final_values(parameters: Parameters) -> dict[str, Parameter]:
    """Those of the last lessons, which are the task that a policy is evaluated on."""
    return {name: x[-1].value if isinstance(x, tuple) else x for name, x in parameters.items()}


class Curriculum:
    """The lesson that each parameter is in. `numbers` are those that an earlier start reached."""

    def __init__(self, parameters: Parameters, numbers: Mapping[str, int] | None = None) -> None:
        self._parameters = parameters
        self._lessons = {name: x for name, x in parameters.items() if isinstance(x, tuple)}
        self.numbers = {
            name: min((numbers or {}).get(name, 0), len(lessons) - 1)
            for name, lessons in self._lessons.items()
        }
        self._smoothed = dict.fromkeys(self._lessons, 0.0)
        # As in ML-Agents, all lessons that follow one policy share one window of its returns.
        self._returns: dict[str, collections.deque[float]] = {}
        for lesson in sorted(self.ending_lessons, key=lambda lesson: lesson.episodes or 0):
            self._returns[lesson.policy] = collections.deque(maxlen=lesson.episodes or 1)

    @property
    def ending_lessons(self) -> list[Lesson]:
        return [lesson for lessons in self._lessons.values() for lesson in lessons[:-1]]

    @property
    def is_over(self) -> bool:
        return all(n + 1 == len(self._lessons[name]) for name, n in self.numbers.items())

    @property
    def values(self) -> dict[str, Parameter]:
        now = {name: self._lessons[name][n].value for name, n in self.numbers.items()}
        return final_values(self._parameters) | now

    def figures(self) -> dict[str, float]:
        """For a row of metrics."""
        return {f"lesson/{name}": float(number) for name, number in self.numbers.items()}

    def require_policies(self, names: Collection[str]) -> None:
        """Raise unless each lesson follows one of these. A run's only policy has the name ""."""
        for policy in {lesson.policy for lesson in self.ending_lessons} - set(names):
            if "" in names:
                raise MatineeError(f"This run has one policy. Leave policy={policy!r} out.")
            if not policy:
                raise MatineeError(f"Give each lesson a policy to follow: {' or '.join(names)}.")
            raise unknown("policy of a lesson", policy, names)

    def note(self, policy: str, returns: Iterable[float]) -> None:
        if policy in self._returns:
            self._returns[policy].extend(returns)

    def advance(self, progress: Mapping[str, float]) -> list[Lesson]:
        """Move on from the lessons that are complete, given each policy's progress. Return them."""
        complete = []
        for name, number in self.numbers.items():
            lesson, *later = self._lessons[name][number : number + 2]
            if later and lesson.policy in progress and self._is_complete(name, lesson, progress):
                self.numbers[name] += 1
                title = later[0].name and f", {later[0].name}"
                log.info("%s is now in lesson %d%s.", name, number + 1, title)
                complete.append(lesson)
        for returns in self._returns.values() if complete else ():
            returns.clear()
        return complete

    def _is_complete(self, name: str, lesson: Lesson, progress: Mapping[str, float]) -> bool:
        returns = self._returns[lesson.policy]
        if len(returns) < (lesson.episodes or 0):
            return False
        if lesson.until_progress is not None:
            return progress[lesson.policy] > lesson.until_progress
        if not returns or lesson.until_return is None:
            return False
        measure = sum(returns) / len(returns)
        if lesson.smoothing:
            measure = _SMOOTHING * self._smoothed[name] + (1 - _SMOOTHING) * measure
            self._smoothed[name] = measure
        return measure > lesson.until_return


def _keys(value: Any) -> Collection[str]:
    return value.keys() if isinstance(value, Mapping) else ()
