"""MuJoCo Playground environments, bare, with their domain randomisation."""

import contextlib
import io
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import MatineeError, require, unknown
from ...utils.settings import check
from ...utils.specs import Image
from ..lanes import Physics
from ..settings import EnvSettings
from .brax import BraxEnv, State
from .warp import LaneData, always_batched, fit_for_training

PRIVILEGED = "privileged_state"
_SUITES = ("dm_control_suite", "locomotion", "manipulation")
_PIXELS = "pixels/"
_MOST_DEFAULT_LANES = 4096


def maker(task: str, num_envs: int | None, settings: EnvSettings) -> Callable[..., Any]:
    return partial(make, task, num_envs)


def make(name: str, lanes: int | None, /, randomize: bool = True, **env_args: Any) -> PlaygroundEnv:
    """The registered environment. `env_args` override its config, by keys such as "noise.level".

    Warp's buffers and cameras are made for `lanes` environments, if that is given.
    """
    playground = require("mujoco_playground", "playground")
    registry = playground.registry
    known = [task for suite in _SUITES for task in getattr(playground, suite).ALL_ENVS]
    if name not in known:
        raise unknown("Playground environment", name, known)
    has_robots = playground._src.mjx_env.MENAGERIE_PATH.exists()
    if name not in playground.dm_control_suite.ALL_ENVS and not has_robots:
        raise MatineeError(
            f"{name} needs the robots of MuJoCo Menagerie. Let Playground download them once: "
            f"python -c \"from mujoco_playground import registry; registry.load('{name}')\""
        )
    config = registry.get_default_config(name).lock()
    chosen: dict[str, Any] = {"impl": "jax"} if "impl" in config else {}
    if env_args.get("vision"):  # only Warp can draw
        chosen = {"impl": "warp"} | ({"vision_config.nworld": lanes} if lanes else {})
    try:
        config.update_from_flattened_dict(chosen | env_args)
    except (KeyError, AttributeError, TypeError) as error:
        raise MatineeError(f"The env_args do not fit the config of {name}: {error}") from error
    if config.get("vision") and config.impl != "warp":
        raise MatineeError("A vision task needs impl='warp'. Leave impl out of env_args.")
    if config.get("impl") == "warp" and not config.get("vision"):
        _enlarge_buffers(config, name, lanes or _MOST_DEFAULT_LANES, env_args)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints a remark if there is none
        randomizer = registry.get_domain_randomizer(name)
    randomize = check("randomize", randomize, bool)
    return PlaygroundEnv(registry.load(name, config), randomizer if randomize else None)


def _enlarge_buffers(config: Any, name: str, lanes: int, env_args: dict[str, Any]) -> None:
    """Warp's contact buffers serve all lanes, and Playground sizes them for its own number."""
    playground = require("mujoco_playground", "playground")
    (suite,) = [suite for suite in _SUITES if name in getattr(playground, suite).ALL_ENVS]
    tuned = require(f"mujoco_playground.config.{suite}_params", "playground").brax_ppo_config(name)
    for size in {"naconmax", "naccdmax"}.intersection(config).difference(env_args):
        config[size] = config[size] and config[size] * math.ceil(lanes / tuned.num_envs)


def adapt(env: Any, randomizer: Callable[..., Any] | None = None) -> PlaygroundEnv:
    """A Playground environment as a `JaxEnv`, to pass to `train` or `make_env`.

    Args:
        env: An `MjxEnv`, without Playground's training wrappers.
        randomizer: A function `(model, keys) -> (models, in_axes)` that gives each lane physics of
            its own. As in Playground's randomisers, `in_axes` is 0 for each leaf of the model that
            varies, and None for the others.
    """
    return PlaygroundEnv(env, randomizer)


class PlaygroundEnv(BraxEnv):
    """An `MjxEnv` as a `JaxEnv`. Each lane draws its physics once, and keeps it in its state."""

    def __init__(self, env: Any, randomizer: Callable[..., Any] | None) -> None:
        config, implementation = env.unwrapped._config, env.mjx_model.impl.value
        if implementation not in ("jax", "warp"):
            raise MatineeError(
                f"MJX's {implementation!r} implementation cannot run inside a compiled loop. "
                "Set impl to 'jax' or 'warp' in the environment's config."
            )
        self._randomizer = randomizer
        num_envs = config.vision_config.nworld if config.get("vision") else None
        self.physics = Physics(implementation == "warp", num_envs)
        super().__init__(env, config.get("episode_length", 1000), config.get("action_repeat", 1))
        names = self.observation_spec if isinstance(self.observation_spec, dict) else ()
        self.privileged = (PRIVILEGED,) if PRIVILEGED in names else ()
        for name in [name for name in names if name.startswith(_PIXELS)]:
            self.observation_spec[name] = Image(self.observation_spec[name].shape, "float32")

    def reset(self, key: jax.Array) -> tuple[State, Any]:
        if self._randomizer is None:
            return self._start(key, {})
        keys = jax.random.split(key)
        models, in_axes = self._randomizer(self.env.mjx_model, jax.random.key_data(keys[1:]))
        varies = jax.tree.leaves(jax.tree.map(lambda _, axis: axis == 0, models, in_axes))
        varied = {i: x[0] for i, x in enumerate(jax.tree.leaves(models)) if varies[i]}
        return self._start(keys[0], varied)

    def render(self, state: State) -> np.ndarray:
        return self.env.render(self._unpacked(state.inner))

    def _reset_inner(self, key: jax.Array, model: dict[int, jax.Array]) -> Any:
        with self._using(model), _with_old_clip(self.env.unwrapped):
            inner = self.env.reset(key)
        if self.physics.uses_warp:
            self._lane_data = LaneData(inner.data)
        return self._packed(inner)

    def _step_inner(self, inner: Any, action: jax.Array, model: dict[int, jax.Array]) -> Any:
        with self._using(model), _with_old_clip(self.env.unwrapped):
            return self._packed(self.env.step(self._unpacked(inner), action))

    def _traced_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        lanes = self.physics.num_envs
        return always_batched(function, lanes) if lanes else super()._traced_once(function)

    def _packed(self, inner: Any) -> Any:
        return (
            inner.replace(data=self._lane_data.pack(inner.data))
            if self.physics.uses_warp
            else inner
        )

    def _unpacked(self, inner: Any) -> Any:
        return (
            inner.replace(data=self._lane_data.unpack(inner.data))
            if self.physics.uses_warp
            else inner
        )

    @contextlib.contextmanager
    def _using(self, model: dict[int, jax.Array]) -> Iterator[None]:
        """Swap leaves of the environment's model, by the attribute that Playground itself swaps."""
        if not (model or self.physics.uses_warp):
            yield
            return
        bare = self.env.unwrapped
        original = bare._mjx_model
        leaves, structure = jax.tree.flatten(original)
        swapped = [model.get(i, x) for i, x in enumerate(leaves)]
        bare._mjx_model = jax.tree.unflatten(structure, swapped)
        if self.physics.uses_warp:
            bare._mjx_model = fit_for_training(bare._mjx_model)
        try:
            yield
        finally:
            bare._mjx_model = original


class _OldNumPy:
    """`jax.numpy`, with the names that `clip` used to have for its bounds."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, x: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> jax.Array:
        return jnp.clip(x, **{"min": a_min, "max": a_max} | bounds)


@contextlib.contextmanager
def _with_old_clip(env: Any) -> Iterator[None]:
    """In Playground 0.2, LeapCubeReorient and PandaRobotiqPushCube still pass `a_max`."""
    names = vars(sys.modules[type(env).__module__])
    if not names["__name__"].startswith("mujoco_playground.") or names.get("jp") is not jnp:
        yield
        return
    names["jp"] = _OldNumPy()
    try:
        yield
    finally:
        names["jp"] = jnp
