"""Refusing what cannot fit, and saying what went wrong."""

import jax
import jax.numpy as jnp
import numpy as np

from ...envs.lanes import TURN, describe_fault
from ...utils.errors import MatineeError
from ...utils.specs import MASK, EnvSpec, Tree
from ...utils.trees import count_bytes, named_leaves
from ..hardware.memory import free_bytes
from ..learners.base import Learner
from ..learners.summary import Fault

# A block holds observations and successors, and the update a reordered copy.
_COPIES_OF_ROLLOUT = 3
# An update holds the old weights and optimiser state, and the new ones or the gradients.
_COPIES_OF_STATE = 2
# A rate means little over fewer steps than this.
_LEAST_STEPS = 10_000


def check_memory(learner: Learner) -> None:
    available = free_bytes(jax.local_devices()[0]) * (
        jax.process_count() if learner.placement.on_cpu else len(learner.placement.devices)
    )
    row = count_bytes(learner.shapes.state.model.network.blank_inputs())
    runs = len(learner.setups)
    replay = runs * count_bytes(learner.shapes.replay)
    needs = {
        ("Replay needs", "capacity"): replay,
        ("A rollout needs", "rollout or num_envs"): (
            runs * learner.block_steps * (row + 32) * _COPIES_OF_ROLLOUT
        ),
        ("The networks need", "hidden"): runs
        * count_bytes(learner.shapes.state)
        * _COPIES_OF_STATE,
        ("The environments need", "num_envs"): runs * count_bytes(learner.shapes.lanes),
        ("A batch needs", "batch, or raise minibatches"): runs * _batch_bytes(learner, row),
    }
    if learner.host_replay and sum(needs.values()) - replay < available:
        available, needs = free_bytes(learner.host_replay.device), dict([*needs.items()][:1])
    if (total := sum(needs.values())) > available:
        what, advice = largest = max(needs, key=needs.__getitem__)
        raise MatineeError(
            f"{what} {needs[largest] / 1e9:,.1f} GB of memory, of the run's {total / 1e9:,.1f} GB, "
            f"and {available / 1e9:,.1f} GB are available. Lower {advice}."
        )


def _batch_bytes(learner: Learner, row: int) -> int:
    """At least its observations, and the activations that the backward pass needs."""
    network = learner.shapes.state.model.network
    units = sum(network.hidden) + sum(network.critic_hidden)
    return learner.agent.batch_size(learner.num_envs) * (row + 2 * units)


def fault_error(spec: EnvSpec, fault: Fault, start: int) -> MatineeError:
    """For a fault in a summary that began at step `start`."""
    step = start + fault.after * spec.action_repeat
    if fault.lane is None:
        return _diverged(fault.field, step)
    problem = describe_fault(spec, fault.field)
    where = f"at step {step}, in environment {fault.lane}"
    advice = (
        " If the simulator only blows up now and then, set drop_nonfinite (--drop-nonfinite 0.001) "
        "to drop up to that share of transitions."
    )
    return MatineeError(f"T{problem[1:]} {where}.{'' if fault.field in (MASK, TURN) else advice}")


def _diverged(name: str, step: int) -> MatineeError:
    return MatineeError(
        f"Training diverged: {name} is not finite at step {step}. "
        "Lower learning_rate, set max_grad_norm, or scale the rewards down."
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
                errors.setdefault(index, _diverged(name, step))
    return errors
