"""Pick: one entity out of a padded list."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.specs import Entities, Real
from .aiming import closeness
from .canvas import BLUE, RED, Canvas

MOST = 16
TOLERANCE, MISS = 0.2, 0.8


class Pick:
    """One step, with 1 to 16 entities in random rows: point at the one that is flagged.

    An entity is (x, y, flag), with the flag 1 for one of them and -1 for the others. The reward is
    1 within 0.2 of that one, and falls to 0 at 0.8. The state is the list itself.
    """

    random_return = 0.2
    best_return = 1.0
    observation_spec: ClassVar = {"entities": Entities((MOST, 3))}
    action_spec = Real((2,), -1, 1)

    def reset(self, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        count_key, order_key, place_key = jax.random.split(key, 3)
        rank = jax.random.permutation(order_key, MOST)[:, None]
        places = jax.random.uniform(place_key, (MOST, 2), minval=-0.8, maxval=0.8)
        is_present = rank <= jax.random.randint(count_key, (), 0, MOST)
        entities = jnp.where(is_present, jnp.hstack([places, jnp.where(rank == 0, 1, -1)]), 0)
        return entities, {"entities": entities}

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        reward = closeness(action, state[state[:, 2].argmax(), :2], TOLERANCE, MISS)
        return state, {"entities": state}, reward, True, {"success": reward == 1}

    def render(self, state: np.ndarray) -> np.ndarray:
        canvas = Canvas()
        for *place, flag in state[state[:, 2] != 0]:
            canvas.disc(place, *((0.09, RED) if flag > 0 else (0.06, BLUE)))
        return canvas.picture
