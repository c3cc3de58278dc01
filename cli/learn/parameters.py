"""Environment parameters: their samplers, and the curricula that move through their lessons."""

import collections
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...envs.unity.settings import Gaussian, MultiRange, Parameter, Uniform
from ...utils.errors import MatineeError, unknown
from ...utils.words import meaning
from .reading import read, read_keys, read_value
from .sections import Criteria, Curriculum, Lenient, Lesson

log = logging.getLogger(__name__)

# For each sampler_type: what makes it, and each key's own name and default.
_SAMPLERS: dict[str, tuple[Any, dict[str, tuple[str, Any]]]] = {
    "constant": (lambda value, seed: value, {"value": ("value", 0.0)}),
    "uniform": (Uniform, {"min_value": ("low", 0.0), "max_value": ("high", 1.0)}),
    "gaussian": (Gaussian, {"mean": ("mean", 1.0), "st_dev": ("std", 1.0)}),
    "multirangeuniform": (MultiRange, {"intervals": ("intervals", [[0.0, 1.0]])}),
}
_KEY_TYPES = {"seed": int, "intervals": tuple[tuple[float, float], ...]}
_SMOOTHING = 0.25


@dataclass(frozen=True, kw_only=True)
class _Sampler(Lenient):
    sampler_type: str
    sampler_parameters: dict[str, Any]


def read_curriculum(content: Any, path: str) -> Curriculum:
    """A plain number or sampler is a curriculum of one lesson."""
    if not (isinstance(content, Mapping) and "curriculum" in content):
        return Curriculum(curriculum=(Lesson(value=_read_value(content, path)),))
    given, lessons = read(Curriculum, content, path).curriculum, []
    if not given:
        raise MatineeError(f"{path}.curriculum has no lessons.")
    for number, lesson in enumerate(given):
        where, criteria = f"{path}.curriculum[{number}]", lesson.completion_criteria
        lessons.append(replace(lesson, value=_read_value(lesson.value, f"{where}.value")))
        is_last = number + 1 == len(given)
        if criteria is None and not is_last:
            raise MatineeError(f"{where} needs completion_criteria, as it is not the last lesson.")
        if criteria and criteria.measure == "progress" and not 0 <= criteria.threshold <= 1:
            raise MatineeError(f"{where} measures progress, so its threshold must be from 0 to 1.")
        if criteria and is_last:
            log.warning("%s is the last lesson, so its completion_criteria are ignored.", where)
    return Curriculum(curriculum=tuple(lessons))


def parameter(value: Any) -> Parameter:
    """What the game is sent for a lesson's value."""
    if not isinstance(value, Mapping):
        return value
    (make, keys), given = _SAMPLERS[value["sampler_type"]], value["sampler_parameters"]
    arguments = {name: given.get(key, default) for key, (name, default) in keys.items()}
    return make(**arguments, seed=None if given.get("seed") == -1 else given.get("seed"))


def _read_value(content: Any, path: str) -> Any:
    """A number, or a sampler in the file's own form."""
    if not isinstance(content, Mapping):
        if isinstance(truth := meaning(content, bool, path), bool):  # ML-Agents sends 1 or 0
            return float(truth)
        return read_value(float, content, path)
    sampler, where = read(_Sampler, content, path), f"{path}.sampler_parameters"
    if (kind := sampler.sampler_type.lower()) not in _SAMPLERS:
        raise unknown(f"sampler_type in {path}:", sampler.sampler_type, _SAMPLERS)
    known = {key: _KEY_TYPES.get(key, float) for key in (*_SAMPLERS[kind][1], "seed")}
    given = read_keys(known, sampler.sampler_parameters, where)
    value = {"sampler_type": kind, "sampler_parameters": given}
    try:
        parameter(value)
    except MatineeError as error:
        raise MatineeError(f"In {path}: {error}") from None
    return value


class Lessons:
    """Where each parameter stands. `numbers` are those that an earlier start reached."""

    def __init__(self, curricula: Mapping[str, Curriculum], numbers: Mapping[str, int]) -> None:
        self._lessons = {name: x.curriculum for name, x in curricula.items()}
        self.numbers = {
            name: min(numbers.get(name, 0), len(lessons) - 1)
            for name, lessons in self._lessons.items()
        }
        self._smoothed = dict.fromkeys(curricula, 0.0)
        windows: dict[str, int] = {}
        for lessons in self._lessons.values():
            for rule in filter(None, (lesson.completion_criteria for lesson in lessons)):
                windows[rule.behavior] = max(windows.get(rule.behavior, 1), rule.min_lesson_length)
        self._returns: dict[str, collections.deque[float]] = {
            behavior: collections.deque(maxlen=size) for behavior, size in windows.items()
        }

    @property
    def values(self) -> dict[str, Parameter]:
        return {name: parameter(self._lessons[name][n].value) for name, n in self.numbers.items()}

    def note(self, behavior: str, returns: Iterable[float]) -> None:
        if behavior in self._returns:
            self._returns[behavior].extend(returns)

    def advance(self, progress: Mapping[str, float]) -> list[Criteria]:
        """Move on where a lesson is complete, and return the criteria that were met."""
        met = []
        for name, number in self.numbers.items():
            lesson, *later = self._lessons[name][number : number + 2]
            rule = lesson.completion_criteria
            if later and rule and rule.behavior in progress and self._is_met(name, rule, progress):
                self.numbers[name] += 1
                log.info("%s is now in lesson %d, %s.", name, number + 1, later[0].name)
                met.append(rule)
        for returns in self._returns.values() if met else ():
            returns.clear()
        return met

    def _is_met(self, name: str, rule: Criteria, progress: Mapping[str, float]) -> bool:
        returns = self._returns[rule.behavior]
        if len(returns) < rule.min_lesson_length:
            return False
        if rule.measure == "progress":
            return progress[rule.behavior] > rule.threshold
        if not returns:
            return False
        measure = sum(returns) / len(returns)
        if rule.signal_smoothing:
            measure = _SMOOTHING * self._smoothed[name] + (1 - _SMOOTHING) * measure
            self._smoothed[name] = measure
        return measure > rule.threshold
