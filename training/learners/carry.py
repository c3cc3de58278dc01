"""What goes into a learner's compiled programs, and what comes out."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from ..hardware.placement import LANES, WHOLE


class SeedSetup(NamedTuple):
    """What sets one seed of a program apart."""

    seed: Any
    settings: dict[str, Any]  # the swept ones
    numbers: Any = None  # [K]: the agent's other sweepable settings, as `Learner.agent_for` reads


class Carry(NamedTuple):
    """All that changes during a run, and so all that a checkpoint holds."""

    state: Any  # the agent's, less its replay
    replay: Any
    lanes: Any  # None for host environments
    opponents: Any = None  # the pool of self-play


CARRY = Carry(WHOLE, LANES, LANES, WHOLE)


class Learned(NamedTuple):
    """The metrics of some learning phases. Each vector has an entry per name."""

    sums: Any  # weighted
    weight: Any  # the gradient steps, or the phases of an agent that counts none
    updates: Any
    spoiled: Any  # bool: not finite in the first phase where any was not
    sound_phases: Any  # how many came before that one

    def then(self, later: Learned) -> Learned:
        was_spoiled = self.spoiled.any()
        return Learned(
            self.sums + later.sums,
            self.weight + later.weight,
            self.updates + later.updates,
            jnp.where(was_spoiled, self.spoiled, later.spoiled),
            self.sound_phases + later.sound_phases * ~was_spoiled,
        )
