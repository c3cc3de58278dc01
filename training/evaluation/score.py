"""Adding up the episodes that lanes play side by side."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ...envs.lanes import EMPTY_MASK, describe_fault, faults
from ...utils.errors import MatineeError
from ...utils.specs import EnvSpec
from .result import LONGEST_EPISODE, Evaluation


class Score(NamedTuple):
    """Of the one episode that each lane plays in a round."""

    returns: Any
    lengths: Any
    playing: Any
    fault: Any
    cut: Any
    scalars: dict[str, Any]  # of each episode's last step; NaN until then
    sums: dict[str, Any]  # of entries of every step's info

    def after(self, step: Any, xp: Any, time_limit: int | None) -> Score:
        """`step` has the reward, valid, ended, fault, scalars and info of a `Step`."""
        reported = {
            name: xp.where(self.playing & step.ended, x, self.scalars.get(name, np.nan))
            for name, x in step.scalars.items()
        }
        goes_on = self.playing & ~step.ended
        cut = goes_on & (self.lengths + 1 >= LONGEST_EPISODE) & (time_limit is None)
        return Score(
            self.returns + xp.where(self.playing, step.reward, 0),
            self.lengths + (self.playing & step.valid),
            goes_on & ~cut,
            xp.where(self.playing & (self.fault == 0), step.fault, self.fault),
            self.cut | cut,
            self.scalars | reported,
            {name: x + xp.where(self.playing, step.info[name], 0) for name, x in self.sums.items()},
        )


def no_score(lanes: int, sums: Collection[str] = (), scalars: Collection[str] = ()) -> Score:
    """Before the first step. Only a compiled loop must know the names of its `scalars` by then."""
    zero, blank = np.zeros(lanes, np.int32), np.zeros(lanes, np.float32)
    figures = dict.fromkeys(scalars, blank + np.nan), dict.fromkeys(sums, blank)
    return Score(blank, zero, zero == 0, zero, zero != 0, *figures)


def conclude(scores: list[Score], episodes: int, spec: EnvSpec, drop: bool) -> Evaluation:
    """The first `episodes` of these rounds. A fault is raised, unless `drop` covers it."""

    def joined(rounds: Any) -> np.ndarray:
        return np.concatenate(rounds)[:episodes]

    *columns, scalars, sums = zip(*scores, strict=True)
    returns, lengths, _, fault, cut = map(joined, columns)
    for kind in fault[fault > 0]:
        if kind == EMPTY_MASK or not drop:
            raise MatineeError(f"In evaluation, {describe_fault(spec, faults(spec)[kind])}.")
    missing = np.full(len(scores[0].returns), np.nan)
    names = sorted({name for own in scalars for name in own})
    figures = {name: joined([own.get(name, missing) for own in scalars]) for name in names}
    figures |= {f"{name}_sum": joined([own[name] for own in sums]) for name in sums[0]}
    figures = {name: x.astype(float) for name, x in figures.items()}
    return Evaluation(returns.astype(float), lengths.astype(int), cut, figures)
