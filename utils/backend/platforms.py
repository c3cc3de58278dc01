"""The platform that code is being traced for, and the control flow that suits each platform.

A CPU skips work cheaply. An accelerator must report each branch and each loop's end to the host,
and launches every turn of a loop separately, so there it is quicker to compute and discard.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax

from ..trees import select

_assumed = jax.make_user_context(None)  # a part of `jit`'s cache key


def platform() -> str:
    """JAX's default backend (cpu, gpu or tpu), unless `assume_platform` says otherwise."""
    return _assumed.value or jax.default_backend()


def on_accelerator() -> bool:
    return platform() != "cpu"


def assume_platform(name: str) -> AbstractContextManager[None]:
    """Within this, runs get the default settings and the programs of that platform.

    They still execute on JAX's own devices, so a CPU can rehearse a run that is meant for a GPU.
    For "gpu" and "tpu", networks are made of plain operations, to which `jax.jvp` applies.

    Example:
        with assume_platform("gpu"):
            matinee.train(PPO(), "matinee:Courier")
    """
    return _assumed(name)


def unroll(turns: int) -> int:
    """The `unroll` of a scan with a light body: `turns` on an accelerator, and 1 on a CPU."""
    if not on_accelerator():
        return 1
    # In a rehearsal, the CPU's compiler would repeat each turn's work within all later turns.
    return 2 if jax.default_backend() == "cpu" else turns


def apply_if[Value](
    condition: jax.Array, function: Callable[[Value], Value], value: Value
) -> Value:
    """`function(value)` if the scalar `condition` holds, and otherwise `value`."""
    if on_accelerator():
        return select(condition, function(value), value)
    return jax.lax.cond(condition, function, lambda value: value, value)
