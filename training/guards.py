"""Refusing what cannot fit, and saying what went wrong."""

import jax
import jax.numpy as jnp
import numpy as np

from ..utils.errors import MatineeError
from ..utils.specs import MASK, Tree
from ..utils.trees import count_bytes, named_leaves
from .devices import free_bytes
from .engine import Engine
from .tally import Fault

# A block holds observations and successors, and the update a reordered copy.
_COPIES_OF_ROLLOUT = 3
# A rate means little over fewer steps than this.
_LEAST_STEPS = 10_000


def check_memory(engine: Engine) -> None:
    available = free_bytes(jax.local_devices()[0]) * (
        jax.process_count() if engine.placement.on_cpu else len(engine.placement.devices)
    )
    row = count_bytes(engine.shapes.state.model.network.blank_inputs())
    runs = len(engine.members)
    replay = runs * count_bytes(engine.shapes.replay)
    rollout = runs * engine.block_steps * (row + 32) * _COPIES_OF_ROLLOUT
    if engine.host_replay and rollout < available:
        available, rollout = free_bytes(engine.host_replay.device), 0
    if replay + rollout > available:
        what, advice = (
            ("Replay", "capacity") if replay > rollout else ("A rollout", "rollout or num_envs")
        )
        raise MatineeError(
            f"{what} needs {(replay + rollout) / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB are available. Lower {advice}."
        )


def fault_error(fault: Fault, start: int) -> MatineeError:
    """For a fault in a tally that began at step `start`."""
    step = f"step {start + fault.after}"
    if fault.lane is None:
        return MatineeError(
            f"Training diverged: {fault.field} is not finite at {step}. "
            "Lower learning_rate, set max_grad_norm, or scale the rewards down."
        )
    where = f"at {step}, in environment {fault.lane}"
    if fault.field == MASK:
        return MatineeError(f"The {MASK} forbids every option of a branch {where}.")
    return MatineeError(
        f"The {fault.field} is not finite {where}. If the simulator only blows up now and then, "
        "set drop_nonfinite (--drop-nonfinite 0.001) to drop up to that share of transitions."
    )


def too_many_dropped(dropped: int, step: int, allowed: float) -> MatineeError | None:
    if dropped <= allowed * max(step, _LEAST_STEPS):
        return None
    return MatineeError(
        f"{dropped} of the first {step} transitions were not finite, which is more than "
        f"drop_nonfinite={allowed} allows."
    )


def spoiled_weights(state: Tree, runs: int, step: int) -> dict[int, MatineeError]:
    """The error of each of the `runs` stacked in `state` that has one.

    The last gradient step can spoil the weights without any loss having shown it.
    """
    errors: dict[int, MatineeError] = {}
    for name, x in named_leaves(state).items():
        if jnp.issubdtype(x.dtype, jnp.floating):
            is_finite = np.isfinite(np.asarray(x)).reshape(runs, x.size // runs).all(1)
            for index in np.flatnonzero(~is_finite).tolist():
                errors.setdefault(index, fault_error(Fault(name, 0), step))
    return errors
