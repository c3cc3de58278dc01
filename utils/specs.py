"""Specs: the one description of observations and actions.

A spec tree is made of dicts and tuples, with the four leaf classes below at its ends. Leaves are
in dm-tree's order (dicts by sorted key) and are named by their path, such as "arm/0/angle".
This module needs NumPy only, because environment workers import it.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree

from .errors import MatineeError, unknown

type Tree = Any
type Shape = tuple[int, ...]

MASK = "action_mask"
# What other libraries call it. These count only where they have the size of a mask.
MASK_ALIASES = ("legal_action_mask", "legal_actions_mask", "action_masks")
# Gymnasium's `OneOf` is a dict with these two keys: a `Category`, and a tuple of spec trees.
CHOICE, OPTIONS = "$choice", "$options"
# Simulators often write "no bound" as the largest float32.
UNBOUNDED = 1e30


def _freeze(leaf: object, **fields: Any) -> None:
    for name, value in fields.items():
        object.__setattr__(leaf, name, value)


def _per_element(value: Any, shape: Shape, kind: type) -> Any:
    """One number if all elements agree, otherwise a flat tuple: hashable, and valid JSON."""
    array = np.asarray(value)
    try:
        full = array if array.size == math.prod(shape) else np.broadcast_to(array, shape)
    except ValueError:
        raise MatineeError(f"{array.size} values do not fit the shape {shape}.") from None
    values = tuple(kind(x) for x in full.ravel().tolist())
    return values if len(set(values)) != 1 else values[0]


def _shape(shape: Any) -> Shape:
    return tuple(int(n) for n in np.atleast_1d(shape))


@dataclass(frozen=True)
class Real:
    """Numbers on a scale. `low` and `high` are numbers or arrays; `dtype` is the simulator's.

    Example:
        Real((3,), low=-1, high=[1, 2, 5])
    """

    shape: Shape = ()
    low: Any = -math.inf
    high: Any = math.inf
    dtype: str = "float32"

    def __post_init__(self) -> None:
        shape = _shape(self.shape)
        low, high = (_per_element(bound, shape, float) for bound in (self.low, self.high))
        _freeze(self, shape=shape, low=low, high=high, dtype=np.dtype(self.dtype).name)
        if not np.all(np.less_equal(low, high)):
            raise MatineeError(f"A lower bound lies above its upper bound in {self}.")


@dataclass(frozen=True)
class Category:
    """Choices among options. Each element is one branch.

    A branch has the values from `start` to `start + sizes - 1`. Both are numbers or arrays.

    Example:
        Category([3, 2])  # two branches, with three options and with two
    """

    sizes: Any
    shape: Shape = ()
    start: Any = 0
    dtype: str = "int32"

    def __post_init__(self) -> None:
        shape = _shape(self.shape) or np.shape(self.sizes)
        sizes, start = (_per_element(value, shape, int) for value in (self.sizes, self.start))
        _freeze(self, shape=shape, sizes=sizes, start=start, dtype=np.dtype(self.dtype).name)
        if np.any(np.less(sizes, 1)):
            raise MatineeError(f"Every branch needs at least one option in {self}.")


@dataclass(frozen=True)
class Image:
    """A picture: (H, W), (H, W, C), or (C, H, W) if `channels_first`.

    With four axes it is a stack: the frames come first, and each is a picture of three axes.
    Encoders divide it by `scale`, which is 255 for uint8 and 1 for other types unless given.

    Example:
        Image((84, 84, 3))
        Image((1, 64, 64), "float32", channels_first=True, scale=10)  # depths of up to 10
    """

    shape: Shape
    dtype: str = "uint8"
    channels_first: bool = False
    scale: float = 0.0

    def __post_init__(self) -> None:
        dtype = np.dtype(self.dtype).name
        scale = float(self.scale or (255 if dtype == "uint8" else 1))
        _freeze(self, shape=_shape(self.shape), dtype=dtype, scale=scale)
        if len(self.shape) not in (2, 3, 4):
            raise MatineeError(f"An image has two to four axes, not the shape {self.shape}.")


@dataclass(frozen=True)
class Entities:
    """A padded list of shape (most entities, features).

    A row is padding if its sum of squares is at most `padding`: by default, if it is all zeros.

    Example:
        Entities((20, 6))  # up to 20 entities, with 6 features each
    """

    shape: Shape
    padding: float = 0.0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        _freeze(self, shape=_shape(self.shape), dtype=np.dtype(self.dtype).name)
        if len(self.shape) != 2:
            raise MatineeError(f"Entities have the shape (count, features), not {self.shape}.")


Leaf = Real | Category | Image | Entities
_LEAF_CLASSES = {kind.__name__: kind for kind in (Real, Category, Image, Entities)}


@dataclass(frozen=True)
class Argument:
    """The action leaf `leaf` counts only when the scalar `Category` at `choice` is in `options`.

    `options` are the environment's own values. `element` limits this to one flat index of `leaf`.

    Example:
        action = {"verb": Category(3), "aim": Real(2, -1, 1)}
        EnvSpec(Real(4), action, arguments=(Argument("aim", "verb", options=(2,)),))
    """

    leaf: str
    choice: str
    options: tuple[int, ...]
    element: int | None = None

    def __post_init__(self) -> None:
        _freeze(self, options=_shape(self.options))


@dataclass(frozen=True)
class EnvSpec:
    """All that an agent knows about an environment.

    `observation` and `action` are trees of dicts and tuples. An observation's leaves are `Real`,
    `Category`, `Image` or `Entities`, and an action's are `Real` or `Category`.

    Example:
        observation = {"camera": Image((64, 64, 3)), "state": Real(12)}
        EnvSpec(observation, Category(4), privileged=("state",))
    """

    observation: Tree
    action: Tree
    masked: bool = False  # whether the environment forbids some discrete options at times
    privileged: tuple[str, ...] = ()  # paths of observation leaves that only the critic sees
    goals: tuple[str, ...] = ()  # paths of observation leaves that say which task to do
    arguments: tuple[Argument, ...] = ()
    action_repeat: int = 1  # the simulator's steps that each action is held for

    def __post_init__(self) -> None:
        observation, action = _canonical(self.observation), _canonical(self.action)
        _freeze(
            self,
            observation=observation,
            action=action,
            privileged=find(observation, self.privileged, "observation"),
            goals=find(observation, self.goals, "observation"),
            arguments=tuple(self.arguments),
        )
        for nest in (observation, action):
            if len(leaves(nest)) < len(tree.flatten(nest)):
                raise MatineeError(
                    f"Two leaves share a path among {[*leaves(nest)]}. Rename a key."
                )
        if not leaves(self.visible):
            raise MatineeError("The policy would see nothing: no observation leaf is left for it.")
        if not any(math.prod(leaf.shape) for leaf in leaves(action).values()):
            raise MatineeError("The action space is empty.")
        for path, leaf in leaves(action).items():
            if not isinstance(leaf, Real | Category):
                raise MatineeError(f"Action {path!r} must be a Real or a Category, not {leaf}.")
        for argument in self.arguments:
            _check_argument(argument, leaves(action))

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def visible(self) -> Tree:
        """The observation spec as the policy sees it."""
        return without(self.observation, self.privileged)

    @property
    def mask_size(self) -> int:
        """The width of a mask: every option of every branch, or 0 if nothing is ever masked."""
        return sum(branch_sizes(self.action)) if self.masked else 0

    def to_json(self) -> dict[str, Any]:
        arguments = [dataclasses.asdict(argument) for argument in self.arguments]
        trees = {"observation": _to_json(self.observation), "action": _to_json(self.action)}
        return {**vars(self), **trees, "arguments": arguments}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> EnvSpec:
        trees = {name: _from_json(data[name]) for name in ("observation", "action")}
        arguments = tuple(Argument(**argument) for argument in data["arguments"])
        fields: dict[str, Any] = {**data, **trees, "arguments": arguments}
        return cls(**fields)


def join(*parts: object) -> str:
    """The path made of these keys and indices. A tree that is a single leaf has the path ""."""
    return "/".join(str(part) for part in parts if part != "")


def leaves(nest: Tree) -> dict[str, Any]:
    """The leaves of a spec tree or a value tree by path, in order. `None` marks a removed leaf."""
    return {join(*path): leaf for path, leaf in tree.flatten_with_path(nest) if leaf is not None}


def map_leaves(function: Callable[..., Any], spec: Tree, *values: Tree, path: str = "") -> Tree:
    """The tree of `function(path, leaf, *values at that leaf)`. Values may hold further keys."""
    if isinstance(spec, dict):
        return {
            key: map_leaves(function, spec[key], *(v[key] for v in values), path=join(path, key))
            for key in sorted(spec)
        }
    if isinstance(spec, tuple):
        return tuple(
            map_leaves(function, part, *(v[index] for v in values), path=join(path, index))
            for index, part in enumerate(spec)
        )
    return None if spec is None else function(path, spec, *values)


def without(nest: Tree, paths: Collection[str], path: str = "") -> Tree:
    """`nest` less the leaves at `paths`. Dicts lose the key; tuples keep `None` in its place."""
    if isinstance(nest, dict):
        kept = {key: without(part, paths, join(path, key)) for key, part in nest.items()}
        return {key: part for key, part in kept.items() if leaves(part)}
    if isinstance(nest, tuple):
        return tuple(without(part, paths, join(path, index)) for index, part in enumerate(nest))
    return None if path in paths else nest


def find(spec: Tree, prefixes: Collection[str], kind: str) -> tuple[str, ...]:
    """The paths of the leaves at or under any of `prefixes`, each of which must exist."""
    paths = leaves(spec)

    def under(path: str, prefix: str) -> bool:
        return prefix in ("", path) or path.startswith(f"{prefix}/")

    for prefix in prefixes:
        if not any(under(path, prefix) for path in paths):
            raise unknown(f"{kind} leaf", prefix, paths)
    return tuple(path for path in paths if any(under(path, prefix) for prefix in prefixes))


def flat(leaf: Leaf, field: str) -> np.ndarray:
    """A leaf's `low`, `high`, `sizes` or `start`, with one entry per element."""
    return np.broadcast_to(getattr(leaf, field), math.prod(leaf.shape))


def category_bounds(leaf: Category) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last value of each element, in the leaf's shape."""
    first = flat(leaf, "start").reshape(leaf.shape)
    return first, first + flat(leaf, "sizes").reshape(leaf.shape) - 1


def describe_categories(leaf: Category) -> str:
    """Such as "0 to 2", or "[0 1] to [2 5]" where the elements differ."""
    first, last = (np.ravel(x)[0] if len(np.unique(x)) == 1 else x for x in category_bounds(leaf))
    return f"{first} to {last}"


def branch_starts(sizes: Sequence[int]) -> np.ndarray:
    """Where each branch's options begin in a mask."""
    return np.cumsum((0, *sizes))[:-1]


def branch_sizes(action: Tree) -> tuple[int, ...]:
    """The number of options of each discrete branch, in order."""
    categories = [leaf for leaf in leaves(action).values() if isinstance(leaf, Category)]
    return tuple(int(size) for leaf in categories for size in flat(leaf, "sizes"))


def has_images(spec: EnvSpec) -> bool:
    return any(isinstance(leaf, Image) for leaf in leaves(spec.observation).values())


def stored_dtype(leaf: Leaf) -> np.dtype:
    """The type in which a leaf's values reach the agent, and are kept in replay."""
    if isinstance(leaf, Category):
        return np.dtype("int32")
    is_bytes = isinstance(leaf, Image) and leaf.dtype in ("uint8", "bool")
    return np.dtype("uint8" if is_bytes else "float32")


def zeros(spec: Tree, *batch: int) -> Tree:
    """A tree of NumPy zeros in the stored types, with the batch axes in front."""
    return map_leaves(lambda _, leaf: np.zeros(batch + leaf.shape, stored_dtype(leaf)), spec)


def _canonical(spec: Tree, path: str = "") -> Tree:
    if isinstance(spec, Mapping):
        return {key: _canonical(spec[key], join(path, key)) for key in sorted(spec)}
    if isinstance(spec, tuple | list):
        return tuple(_canonical(part, join(path, index)) for index, part in enumerate(spec))
    if not isinstance(spec, Leaf):
        raise MatineeError(
            f"The spec at {path!r} is {spec!r}, not a Real, Category, Image or Entities."
        )
    return spec


def _check_argument(argument: Argument, actions: Mapping[str, Leaf]) -> None:
    for path in (argument.leaf, argument.choice):
        if path not in actions:
            raise unknown("action leaf", path, actions)
    choice, leaf = actions[argument.choice], actions[argument.leaf]
    if not isinstance(choice, Category) or math.prod(choice.shape) != 1:
        raise MatineeError(f"Action {argument.choice!r} is not a single discrete choice.")
    if argument.leaf == argument.choice:
        raise MatineeError(f"Action {argument.leaf!r} cannot be its own argument.")
    values = range(choice.start, choice.start + choice.sizes)
    if not set(argument.options) <= set(values):
        raise MatineeError(
            f"Action {argument.choice!r} takes {values[0]} to {values[-1]}, not {argument.options}."
        )
    if argument.element is not None and not 0 <= argument.element < math.prod(leaf.shape):
        raise MatineeError(
            f"Action {argument.leaf!r} of shape {leaf.shape} has no element {argument.element}."
        )


def _to_json(spec: Tree) -> Any:
    if isinstance(spec, dict):  # as pairs, because keys need not be text
        return {"dict": [[key, _to_json(part)] for key, part in spec.items()]}
    if isinstance(spec, tuple):
        return {"tuple": [_to_json(part) for part in spec]}
    return {type(spec).__name__: vars(spec)}


def _from_json(data: Mapping[str, Any]) -> Tree:
    ((kind, content),) = data.items()
    if kind == "dict":
        return {key: _from_json(part) for key, part in content}
    if kind == "tuple":
        return tuple(_from_json(part) for part in content)
    return _LEAF_CLASSES[kind](**content)
