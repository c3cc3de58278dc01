"""What a compiled loop's episodes came to, reduced on the device to a few numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...envs.lanes import EMPTY_MASK
from ...utils.axes import Axis, device_count, total
from .compiled_collector import Report
from .summary import Fault, Summary

_NOWHERE = np.iinfo(np.int32).max


class Collected(NamedTuple):
    """Of some blocks in a row, over all lanes and devices. Zeros stand for no block."""

    blocks: Any
    sums: Any  # [figures], over finished episodes, in the order of the figures' names
    counts: Any  # int32 [figures]
    dropped: Any
    fault: Any  # int32 [3]: the first fault's kind (0 for none), block, and step within that

    @classmethod
    def of(cls, report: Report, drops: bool, axis: Axis) -> Collected:
        """With `drops`, a transition that is not finite is counted, and is no fault."""
        values = [report.scalars[name] for name in sorted(report.scalars)]
        counted = [report.finished & jnp.isfinite(x) for x in values]
        sums = [jnp.where(*pair, 0).sum(dtype=float) for pair in zip(counted, values, strict=True)]
        dropped = (report.fault > EMPTY_MASK) & drops
        return cls(
            blocks=jnp.int32(1),
            sums=total(jnp.stack(sums), axis),
            counts=total(jnp.stack([x.sum() for x in counted]), axis),
            dropped=total(dropped.sum(), axis),
            fault=_first_fault(jnp.where(dropped, 0, report.fault), axis),
        )

    def then(self, later: Collected) -> Collected:
        fault = jnp.where(self.fault[0] > 0, self.fault, later.fault.at[1].add(self.blocks))
        return jax.tree.map(jnp.add, self, later)._replace(fault=fault)

    def summary(
        self, figures: Sequence[str], faults: Sequence[str], block_steps: int, num_envs: int
    ) -> Summary:
        """From host arrays. `figures` and `faults` are their names."""
        summary = Summary(steps=int(self.blocks) * block_steps, dropped=int(self.dropped))
        for entry in zip(figures, self.sums.tolist(), self.counts.tolist(), strict=True):
            summary.add(*entry)
        kind, block, step = self.fault.tolist()
        if kind:
            summary.fault = Fault(faults[kind], block * block_steps + step + 1, step % num_envs)
        return summary


def _first_fault(kinds: jax.Array, axis: Axis) -> jax.Array:
    """Among `kinds` [T, L]. A block's steps are counted lane by lane within each time."""
    time, lane = jnp.indices(kinds.shape, sparse=True)
    if axis is not None:
        lane += jax.lax.axis_index(axis) * kinds.shape[1]
    steps = time * kinds.shape[1] * device_count(axis) + lane
    first = jnp.where(kinds > 0, steps, _NOWHERE).min()
    first = first if axis is None else jax.lax.pmin(first, axis)
    kind = total(jnp.where(steps == first, kinds, 0).sum(), axis)
    return jnp.stack([kind, 0, first], dtype=jnp.int32)
