"""What a collector sees of any simulator: a batch of environments that reset themselves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..utils.errors import MatineeError
from ..utils.specs import (
    MASK,
    Category,
    EnvSpec,
    Shape,
    Tree,
    describe_categories,
    join,
    leaves,
    stored_dtype,
)
from .parameters import Parameter

if TYPE_CHECKING:
    import jax


class Step(NamedTuple):
    """The result of one action in each of L lanes. A lane is one copy of the environment.

    Every array has the lanes as its first axis. They are NumPy's for `HostLanes`, and JAX's for
    `CompiledLanes`. An observation is a tree like `spec.observation`, of float32, int32
    (categories) and uint8 (images). A mask is bool [L, spec.mask_size], true where an option is
    allowed. The one-step target of a value function V is, wherever the step is `valid`,

        reward + gamma * discount * V(next_observation)
    """

    observation: Tree  # to act on next: after an ending, the new episode's first
    mask: Any
    reward: Any  # float32
    discount: Any  # float32; 0 at a real termination, otherwise 1 unless the simulator says less
    ended: Any  # bool; the episode is over (terminated, out of time or faulty), or this is filler
    next_observation: Tree  # the true successor, which differs from `observation` where `ended`
    next_mask: Any
    valid: Any  # bool; false for a fault and for the filler step of a next-step autoreset
    fault: Any  # int32 index into `faults(spec)`; 0 if nothing went wrong
    scalars: Mapping[str, Any]  # float32 figures of the episode where `ended`; NaN if unreported
    # float32 [L, *shape] for each path in `info_shapes`: what the environment said on this step
    info: Mapping[str, Any] = {}


def faults(spec: EnvSpec, info: Collection[str] = ()) -> tuple[str, ...]:
    """What each value of `Step.fault` names.

    A lane with an unusable field is reset at once; its step is `ended`, not `valid`, and holds
    finite numbers. `EMPTY_MASK` means that the next decision has a branch with no option allowed.
    All entries of `Step.info` share the last value. Given their paths in `info`, it names them.
    """
    return (
        "",
        MASK,
        "reward",
        *(join("observation", p) for p in leaves(spec.observation)),
        "terminated",
        "truncated",
        MASK_ENTRY,
        TURN,
        " or ".join(join(INFO, path) for path in info) or INFO,
    )


def describe_fault(spec: EnvSpec, name: str) -> str:
    """What is wrong, for a name out of `faults`: "the reward is not finite"."""
    if name == MASK:
        return f"the {MASK} forbids every option of a branch"
    if name == MASK_ENTRY:
        return f"an entry of the {MASK} is negative or NaN"
    if name == TURN:
        return "the game has alternates = True, but several moves came between a player's turns"
    if name == INFO:
        return "an entry that is read from the step's info is not finite"
    if name in ("terminated", "truncated"):
        return f"the flag {name} is neither true nor false"
    leaf = {join("observation", p): x for p, x in leaves(spec.observation).items()}.get(name)
    if isinstance(leaf, Category):
        return f"the {name} is outside its categories {describe_categories(leaf)}"
    if leaf and stored_dtype(leaf) == np.uint8:
        return f"the {name} does not hold the whole numbers from 0 to 255 of a {leaf.dtype} image"
    is_wide = leaf and leaf.dtype == "float64"
    return f"the {name} is not finite{' (or too large for float32)' if is_wide else ''}"


def require_info(wanted: Mapping[str, Shape], given: Mapping[str, Shape]) -> None:
    """Raise unless lanes whose `info_shapes` are `given` pass on all that is `wanted`."""
    for path, shape in wanted.items():
        if given.get(path) != shape:
            raise MatineeError(
                f"These lanes are made already, without the info {path!r} of shape {shape}. "
                f"Make them with make_env(..., info={dict(wanted)})."
            )


EMPTY_MASK = 1
MASK_ENTRY = f"{MASK} entry"
INFO, TURN = "info", "turn"
# The entry of a compiled state that only saves work. Zeros may take its place at any time.
CACHE = "cache"


class Physics(NamedTuple):
    """What a run must know of a Brax or Playground environment."""

    uses_warp: bool = False  # its kernels are not XLA's, and its lanes share buffers
    num_envs: int | None = None


class CompiledLanes(ABC):
    """JAX environments. The methods are pure, and serve as many lanes as they are given keys.

    Example:
        >>> import jax, matinee
        >>> lanes = matinee.make_env("matinee:Pick")
        >>> reset_keys, step_keys = jax.random.split(jax.random.key(0), (2, 8))
        >>> state, observation, mask = lanes.reset(reset_keys)
        >>> state, step = lanes.step(step_keys, state, jax.numpy.zeros((8, 2)))
        >>> step.reward.shape
        (8,)
    """

    spec: EnvSpec
    info_shapes: Mapping[str, Shape] = MappingProxyType({})  # of the entries of `Step.info`
    max_episode_steps: int | None = None  # the time limit, where one is known
    physics: Physics | None = None
    is_slow = False  # a step is as much work as physics, and as slow to compile
    is_light = False  # neither a step nor a reset is costly

    @property
    def num_envs(self) -> int | None:
        """The one number of lanes that the simulator was built for, if there is one."""
        return self.physics.num_envs if self.physics else None

    @abstractmethod
    def reset(self, keys: jax.Array) -> tuple[Tree, Tree, jax.Array]:
        """Start one lane for each of the random `keys` [L].

        Returns:
            The state (a tree of plain arrays [L, ...]), the observation [L, ...], and the mask
            [L, spec.mask_size].
        """

    @abstractmethod
    def step(
        self, keys: jax.Array, state: Tree, action: Tree, batch_axis: str | None = None
    ) -> tuple[Tree, Step]:
        """Take one action in every lane, and reset those whose episodes end.

        Args:
            keys: Fresh random keys [L].
            state: From `reset`, or from the step before.
            action: A tree like `spec.action` of arrays [L, ...], in the environment's own units.
            batch_axis: Under `jax.vmap`, the name of the mapped axis. With it, resets are still
                skipped on the steps where no episode ends.

        Returns:
            The next state, and the `Step`.
        """

    def step_within_episode(self, keys: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Step]:
        """As `step`, for a caller who has no use for a lane once its episode has ended."""
        return self.step(keys, state, action)

    def staggered(self, state: Tree) -> Tree:
        """A state from `reset`, with the first episodes' time limits spread evenly."""
        return state

    def elapsed(self, state: Tree) -> jax.Array | int:
        """How many actions [L] of its time limit each episode has used, if it can be staggered."""
        return 0

    def attribute(self, name: str) -> Any:
        """The environment's own attribute of this name, or None."""
        return None

    @abstractmethod
    def render(self, state: Tree) -> np.ndarray:
        """The first lane as a uint8 picture [H, W, 3]."""

    def close(self) -> None:  # noqa: B027
        """Release what the simulator holds."""


class HostLanes(ABC):
    """Environments that run outside JAX. The next call reuses the arrays that one returns.

    Example:
        >>> import matinee
        >>> lanes = matinee.make_env("Pendulum-v1", 2)
        >>> lanes.set_parameters({"g": matinee.envs.Uniform(low=5, high=15)})
        >>> observation, mask = lanes.reset(seeds=[0, 1])
        >>> lanes.step(np.zeros((2, 1))).observation.shape
        (2, 3)
        >>> lanes.close()
    """

    spec: EnvSpec
    info_shapes: Mapping[str, Shape] = MappingProxyType({})  # of the entries of `Step.info`
    num_envs: int
    max_episode_steps: int | None = None  # the longest time limit, if every lane has a known one
    can_cut = False  # whether it can end one lane's episode early

    @abstractmethod
    def reset(self, seeds: list[int]) -> tuple[Tree, np.ndarray]:
        """Start every lane from its own seed.

        Returns:
            The observation [L, ...] and the mask [L, spec.mask_size].
        """

    @abstractmethod
    def step(self, action: Tree) -> Step:
        """Take one action in every lane, and reset those whose episodes end.

        Args:
            action: A tree like `spec.action` of NumPy arrays [L, ...], in the environment's own
                units.
        """

    def cut(self, lanes: Collection[int]) -> None:
        """If it `can_cut`: end these lanes' episodes with the next step, as a time limit would."""
        raise MatineeError("These lanes cannot be reset one at a time.")

    def set_parameters(self, values: Mapping[str, Parameter]) -> None:
        """Set attributes of the environment before each lane's next reset, and every later one.

        Args:
            values: For each attribute's name, a number, or a sampler to draw from for each
                episode. Parameters that were set before, and are not named here, stay in force.
        """
        raise MatineeError(
            "Environment parameters need environments that are reset one at a time and have "
            "attributes to set. EnvPool and natively vectorised environments have not, nor has a "
            "wrapped vector environment that resets itself. Pass the name of a Gymnasium "
            "environment, or a function that makes a single one."
        )

    def attribute(self, name: str) -> Any:
        """The first environment's attribute of this name. None if it lacks it or is in a worker."""
        return None

    @abstractmethod
    def render(self) -> np.ndarray:
        """The first lane as a uint8 picture [H, W, 3]."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers, and close the environments that were made here."""
