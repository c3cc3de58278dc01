"""Recall: a task that only a policy with memory can solve."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.settings import Count, Settings
from ...utils.specs import Category, Real
from .canvas import BLUE, GOLD, INK, RED, Canvas


class State(NamedTuple):
    cue: jax.Array  # 0 or 1
    steps: jax.Array


@dataclass(frozen=True, kw_only=True)
class Recall(Settings):
    """The first observation shows a cue, -1 or 1. At the prompt, action 0 or 1 must repeat it.

    That last step pays 1 or -1, and the others nothing.
    """

    delay: Count = 20
    """Steps from the cue to the prompt. An episode has one more."""

    random_return = 0.0
    best_return = 1.0
    observation_spec: ClassVar = {"cue": Real((), -1, 1), "prompt": Real((), 0, 1)}
    action_spec = Category(2)

    def reset(self, key: jax.Array) -> tuple[State, dict[str, jax.Array]]:
        state = State(jax.random.bernoulli(key).astype(jnp.int32), jnp.int32(0))
        return state, self._observe(state)

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[Any, ...]:
        is_asked, is_right = state.steps == self.delay, action == state.cue
        after = State(state.cue, state.steps + 1)
        reward = is_asked * (2 * is_right - 1)
        return after, self._observe(after), reward, is_asked, {"success": is_right}

    def render(self, state: State) -> np.ndarray:
        canvas = Canvas()
        if state.steps == 0:
            canvas.disc((state.cue - 0.5, 0), 0.35, (RED, BLUE)[state.cue])
        if state.steps == self.delay:
            canvas.box((0, 0), 0.25, GOLD)
        canvas.line((-0.9, -0.85), (1.8 * state.steps / self.delay, 0), 0.02, INK)
        return canvas.picture

    def _observe(self, state: State) -> dict[str, jax.Array]:
        cue = (state.steps == 0) * (2 * state.cue - 1)
        return {"cue": cue, "prompt": state.steps == self.delay}
