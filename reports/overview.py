"""The comparison over all tasks: which groups are one method, and their normalised scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..utils.errors import MatineeError, unknown
from ..utils.settings import check
from .aggregates import interquartile_mean, probability_of_improvement
from .groups import Environments, Group, split
from .runs import matching

type Ranges = Mapping[str, Sequence[float]]


class Method(NamedTuple):
    """The groups that have one label, in every task. Estimates are [3], as in `aggregates`."""

    label: str
    groups: list[Group]
    scores: list[np.ndarray]  # for each task, normalised
    iqm: np.ndarray
    improvement: np.ndarray | None  # on the baseline; None for the baseline itself


@dataclass(frozen=True)
class Overview:
    """It has no methods where there is nothing to aggregate."""

    score: str  # the logged figure
    methods: list[Method] = field(default_factory=list)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # what becomes 0 and 1
    has_given_ranges: bool = False
    baseline: str = ""
    lacking: dict[str, list[str]] = field(default_factory=dict)  # other labels, and their tasks


def aggregate(
    environments: Environments, score: str, ranges: Ranges | None, baseline: str | None
) -> Overview:
    """Over the methods that have a final `score` in every environment."""
    ranges = check("ranges", {} if ranges is None else ranges, dict[str, tuple[float, float]])
    is_asked_for = bool(ranges) or baseline is not None
    if len(environments) == 1 and not is_asked_for:
        return Overview(score)
    tasks = {group: name for name, groups in environments.items() for group in groups}
    complete, lacking = {}, {}
    for label, groups in split(tasks, lambda group: group.label).items():
        scored = {tasks[group]: group for group in groups if group.scores(score).size}
        if absent := [name for name in environments if name not in scored]:
            lacking[label] = absent
        else:
            complete[label] = list(scored.values())
    if baseline is not None and baseline not in (*complete, *lacking):
        raise unknown("baseline", baseline, [*complete, *lacking])
    if baseline in lacking or (is_asked_for and not complete):
        label = baseline or next(iter(lacking))
        raise MatineeError(
            f"{label} has no finished run with {score} on {lacking[label][0]}, so it cannot be "
            "compared over all tasks. Groups are matched by their labels."
        )
    # Between its own worst and best run, a method alone would always score about a half.
    if len(complete) < 2 and not ranges:
        if baseline is not None:
            raise MatineeError(f"No other group has {score} on every task, to compare with it.")
        return Overview(score, lacking=lacking)

    raw = {label: [group.scores(score) for group in own] for label, own in complete.items()}
    spans = _given_ranges(environments, ranges) if ranges else _observed_ranges(environments, raw)
    baseline = baseline or next(iter(complete))
    methods = []
    for label, groups in complete.items():
        scores = [*map(_normalized, raw[label], spans.values(), strict=True)]
        improvement = (
            None if label == baseline else probability_of_improvement(raw[label], raw[baseline])
        )
        methods.append(Method(label, groups, scores, interquartile_mean(scores), improvement))
    return Overview(score, methods, spans, bool(ranges), baseline, lacking)


def _given_ranges(
    environments: Environments, ranges: Mapping[str, tuple[float, float]]
) -> dict[str, tuple[float, float]]:
    """A task goes by its name or its label. Where several keys fit it, the last one counts."""
    titles = {x: title for title, own in environments.items() for x in (own[0].environment, title)}
    spans: dict[str, tuple[float, float]] = {}
    for pattern, (low, high) in ranges.items():
        if low >= high:
            raise MatineeError(f"The range of {pattern} should rise, not go from {low} to {high}.")
        if not (names := matching(pattern, titles)):
            raise unknown("environment", pattern, titles)
        spans |= {titles[name]: (low, high) for name in names}
    if absent := [name for name in environments if name not in spans]:
        raise MatineeError(f"{absent[0]} has no range. Give one for every environment, or none.")
    return {name: spans[name] for name in environments}


def _observed_ranges(
    environments: Environments, scores: Mapping[str, Sequence[np.ndarray]]
) -> dict[str, tuple[float, float]]:
    by_task = [np.concatenate(task) for task in zip(*scores.values(), strict=True)]
    return {name: (x.min(), x.max()) for name, x in zip(environments, by_task, strict=True)}


def _normalized(scores: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    low, high = span
    return (scores - low) / (high - low) if high > low else np.full_like(scores, 0.5)
