"""navix's grid worlds, through `_step`: the public `step` computes a reset beside every step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import MatineeError, require, unknown
from ...utils.specs import Category, Image, Leaf, Real
from ..settings import EnvSettings

_SYMBOLIC = "symbolic", "symbolic_first_person"
_CATEGORICAL = "categorical", "categorical_first_person"
_VIEWS = *_SYMBOLIC, *_CATEGORICAL, "rgb", "rgb_first_person"
# navix's own spaces do not give each channel's count.
_KINDS, _COLOURS, _STATES = 11, 6, 4
_WALL, _OUTSIDE = -1, 100  # in a categorical view
_ZOOM = 4  # a tile has 8 pixels


def maker(task: str, num_envs: int | None, settings: EnvSettings) -> Callable[..., Any]:
    return partial(make, task)


def make(name: str, **env_args: Any) -> NavixEnv:
    """The registered environment. `env_args` go to `navix.make`; `observation_fn` may be a name."""
    navix = require("navix", "navix")
    if name not in navix.registry():
        raise unknown("navix environment", name, navix.registry())
    if isinstance(view := env_args.get("observation_fn"), str):
        if view not in _VIEWS:
            raise unknown("observation_fn", view, _VIEWS)
        env_args["observation_fn"] = getattr(navix.observations, view)
    return NavixEnv(navix.make(name, **env_args))


def adapt(env: Any) -> NavixEnv:
    """From an environment such as `navix.make` returns."""
    return NavixEnv(env)


class NavixEnv:
    """A navix environment as a `JaxEnv`. Its state is navix's `Timestep`."""

    def __init__(self, env: Any) -> None:
        self._navix = navix = require("navix", "navix")
        if not isinstance(env, navix.Environment):
            raise MatineeError("Pass the bare navix environment, as navix.make returns it.")
        self.env, self.max_episode_steps = env, env.max_steps
        self._view = {getattr(navix.observations, x): x for x in _VIEWS}.get(env.observation_fn)
        _, observation = jax.eval_shape(self.reset, jax.random.key(0))
        self.observation_spec = jax.tree.map(partial(_leaf, self._view), observation)
        self.action_spec = Category(len(env.action_set))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        timestep = self.env.reset(key)
        return self._stored(timestep, _events(timestep)), timestep.observation

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        after = self.env._step(state, action)
        # navix forgets an event after its step, and only an episode's last `info` is logged.
        info = {name: x | state.info["events"][name] for name, x in _events(after).items()}
        stored = self._stored(after, info)
        return stored, after.observation, after.reward, after.is_termination(), info

    def render(self, state: Any) -> np.ndarray:
        world = jax.tree.map(jnp.asarray, state.state)
        cache = self._navix.rendering.cache.RenderingCache.init(world.grid)
        picture = np.asarray(self._navix.observations.rgb(world.replace(cache=cache)))
        return picture.repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1)

    def _stored(self, timestep: Any, events: dict[str, jax.Array]) -> Any:
        """Without what no step reads. The picture of the floor is most of a lane's memory."""
        is_drawn = self._view not in (*_SYMBOLIC, *_CATEGORICAL)
        world = timestep.state if is_drawn else timestep.state.replace(cache=None)
        info = timestep.info | {"events": events}
        return timestep.replace(state=world, observation=None, info=info)


def _events(timestep: Any) -> dict[str, jax.Array]:
    events = timestep.state.events
    return {"_".join(event): events.happened(event) for event in events.events}


def _leaf(view: str | None, array: jax.ShapeDtypeStruct) -> Leaf:
    """Symbols are names and not amounts, so networks get them one-hot."""
    if view in _SYMBOLIC:
        return Category([_KINDS, _COLOURS, _STATES], array.shape, dtype=array.dtype)
    if view in _CATEGORICAL:
        last = _KINDS - 1 if view == "categorical" else _OUTSIDE
        return Category(last - _WALL + 1, array.shape, start=_WALL)
    return Image(array.shape) if view else Real(array.shape, dtype=array.dtype)
