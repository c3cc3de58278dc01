"""What a user, or an environment itself, declares about the spaces."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ..utils.errors import MatineeError
from ..utils.settings import check, hints
from ..utils.specs import (
    CHOICE,
    UNBOUNDED,
    Argument,
    Category,
    Entities,
    EnvSpec,
    Image,
    Leaf,
    Real,
    Tree,
    find,
    flat,
    leaves,
    map_leaves,
)
from .settings import EnvSettings

DECLARATIONS = ("images", "entities", "privileged", "goals", "arguments", "action_bounds")
# Games use these for other things too, such as a list of monsters or of sprites.
_COMMON_NAMES = ("images", "entities", "goals", "arguments")


def declare(spec: EnvSpec, settings: EnvSettings, env: object = None) -> EnvSpec:
    """`spec` with the declarations of `settings`, and failing those, of `env`'s attributes."""
    own = dict(_own_declarations(env))
    given = {name: getattr(settings, name) for name in DECLARATIONS}
    chosen = own | {name: value for name, value in given.items() if value is not None}

    observation = spec.observation
    for prefix, layout in (own.get("images", {}) | settings.images).items():
        observation = _change(observation, prefix, _as_image, layout)
    for prefix in chosen.get("entities", ()):
        observation = _change(observation, prefix, _as_entities)

    action, arguments = spec.action, spec.arguments
    if "action_bounds" in chosen:
        action = map_leaves(lambda p, leaf: _bound(p, leaf, *chosen["action_bounds"]), action)
    if "arguments" in chosen:
        # The options of a OneOf stay, since the environment never receives the unchosen ones.
        options = [argument for argument in arguments if argument.choice.endswith(CHOICE)]
        arguments = (*options, *_parse_arguments(action, chosen["arguments"]))
    return dataclasses.replace(
        spec,
        observation=observation,
        action=action,
        privileged=chosen.get("privileged", spec.privileged),
        goals=chosen.get("goals", spec.goals),
        arguments=arguments,
    )


def _own_declarations(env: object) -> Iterator[tuple[str, Any]]:
    for name in DECLARATIONS:
        value = getattr(env, name, None)
        if isinstance(value, Collection):
            value = (value,) if isinstance(value, str) else value
            try:
                yield name, check(name, value, hints(EnvSettings)[name])
            except MatineeError:
                if name not in _COMMON_NAMES:
                    raise


def _change(observation: Tree, prefix: str, convert: Callable[..., Leaf], *details: Any) -> Tree:
    paths = find(observation, [prefix], "observation")

    def change(path: str, leaf: Leaf) -> Leaf:
        try:
            return convert(leaf, *details) if path in paths else leaf
        except MatineeError as error:
            raise MatineeError(f"The observation leaf {path!r} is misdeclared. {error}") from None

    return map_leaves(change, observation)


def _as_image(leaf: Leaf, layout: str) -> Leaf:
    if layout == "no":
        return Real(leaf.shape, 0, leaf.scale, leaf.dtype) if isinstance(leaf, Image) else leaf
    scale = 0.0
    if isinstance(leaf, Image):
        scale = leaf.scale
    elif isinstance(leaf, Category):
        scale = np.max(flat(leaf, "start") + flat(leaf, "sizes") - 1)
    elif isinstance(leaf, Real) and 0 < np.max(leaf.high) < UNBOUNDED:
        scale = np.max(leaf.high)
    channels_first = layout == "channels_first" and len(leaf.shape) > 2
    return Image(leaf.shape, leaf.dtype, channels_first, scale)


def _as_entities(leaf: Leaf) -> Leaf:
    return leaf if isinstance(leaf, Entities) else Entities(leaf.shape, dtype=leaf.dtype)


def _bound(path: str, leaf: Leaf, lowest: float, highest: float) -> Leaf:
    if not isinstance(leaf, Real):
        return leaf
    low, high = flat(leaf, "low"), flat(leaf, "high")
    new_low = np.where(low < -UNBOUNDED, lowest, low)
    new_high = np.where(high > UNBOUNDED, highest, high)
    if lowest >= highest or np.any((new_low >= new_high) & (low < high)):
        raise MatineeError(
            f"The action_bounds {lowest, highest} leave no room for the action {path!r}, whose "
            f"own bounds are {leaf.low} and {leaf.high}. Give the lower bound first."
        )
    return Real(leaf.shape, new_low, new_high, leaf.dtype)


def _parse_arguments(action: Tree, declared: Mapping[str, str]) -> Iterator[Argument]:
    for target, condition in declared.items():
        place = re.fullmatch(r"(.*?)(?:\[(\d+)\])?", target.strip())
        choice = re.fullmatch(r"(.*?)\s*=\s*(-?\d+(?:\s*,\s*-?\d+)*)", condition.strip())
        if not place or not choice:
            raise MatineeError(
                f"The argument {target!r} cannot belong to {condition!r}. Name a discrete action "
                f'and its values, as in "kind=0" or "kind=1,2". The actions: {[*leaves(action)]}.'
            )
        options = tuple(int(option) for option in choice[2].split(","))
        for path in find(action, [place[1]], "action"):
            yield Argument(path, choice[1], options, int(place[2]) if place[2] else None)
