"""What a user, or an environment itself, declares about the spaces."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ...utils.errors import MatineeError
from ...utils.settings import check, hints
from ...utils.specs import (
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
    category_bounds,
    find,
    flat,
    join,
    leaves,
    map_leaves,
)
from ..settings import EnvSettings, trained_spec

DECLARATIONS = ("images", "entities", "privileged", "goals", "arguments", "action_bounds")
_GOAL, _CRITIC, _ACTORS = "desired_goal", "critic", ("actor", "policy")
# How alike a name must be to a leaf's to count as a slip of the pen.
_LIKENESS = 0.8


def declare(spec: EnvSpec, settings: EnvSettings, env: object = None) -> EnvSpec:
    """`spec` with the declarations of `settings`, and failing those, of `env`'s attributes.

    With a trained agent's spec among the settings, that takes the place of the attributes.
    """
    trained = trained_spec(settings)
    if settings.action_bounds and not trained and not _lacks_bounds(spec.action):
        raise MatineeError(
            "action_bounds only gives bounds to continuous actions that lack them, and none does "
            "here. Leave the setting out, or change the environment's action space."
        )
    own = _by_convention(spec) | dict(_own_declarations(env, spec, settings))
    if trained and _has_same_spaces(spec, trained):
        redeclared = () if settings.entities is None else Entities
        observation = map_leaves(
            lambda _, leaf, read: leaf if isinstance(read, redeclared) else read,
            spec.observation,
            trained.observation,
        )
        spec = dataclasses.replace(
            trained, observation=observation, action=spec.action, masked=spec.masked
        )
        own = {name: value for name, value in own.items() if name == "action_bounds"}
    repeat = settings.action_repeat or (trained.action_repeat if trained else 1)
    if repeat > 1 and spec.masked:
        raise MatineeError(
            "action_repeat cannot be used with action masks, since the next mask may forbid the "
            "action that is held."
        )
    return dataclasses.replace(_declared(spec, settings, own), action_repeat=repeat)


def _declared(spec: EnvSpec, settings: EnvSettings, own: dict[str, Any]) -> EnvSpec:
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


def _by_convention(spec: EnvSpec) -> dict[str, Any]:
    """What the usual names of a dict's entries declare."""
    keys = [str(key) for key in spec.observation] if isinstance(spec.observation, dict) else []
    has_actor = any(key in _ACTORS for key in keys)
    hidden = [k for k in keys if k.startswith("privileged") or (k == _CRITIC and has_actor)]
    found = {
        "privileged": hidden if hidden != keys else [],
        "goals": [k for k in keys if k == _GOAL],
    }
    return {name: tuple(paths) for name, paths in found.items() if paths}


def _own_declarations(
    env: object, spec: EnvSpec, settings: EnvSettings
) -> Iterator[tuple[str, Any]]:
    """Those attributes of `env` that are meant as declarations, and do not just share a name."""
    for name in DECLARATIONS:
        value = getattr(env, name, None)
        is_replaced = name != "images" and getattr(settings, name) is not None
        if is_replaced or not isinstance(value, Collection):
            continue
        value = (value,) if isinstance(value, str) else value
        # To drop one of these two would change the task unnoticed.
        matters = {
            "action_bounds": _lacks_bounds(spec.action),
            "privileged": len(leaves(spec.observation)) > 1,
        }.get(name)
        if matters is False:
            continue
        try:
            declared = check(name, value, hints(EnvSettings)[name])
        except MatineeError as error:
            if matters:
                raise MatineeError(
                    f"The environment's attribute {name} is read as a setting. {error} "
                    "If it means something else, rename it, or give the setting."
                ) from None
            continue
        named = spec.action if name == "arguments" else spec.observation
        if matters or not declared or any(_names_a_leaf(path, named) for path in declared):
            yield name, declared


def _names_a_leaf(name: str, spec: Tree) -> bool:
    """Whether `name` is the path of a leaf or of a branch, or nearly so."""
    keys = [path.split("/") for path in leaves(spec)]
    paths = {join(*parts[:depth]) for parts in keys for depth in range(len(parts) + 1)}
    return bool(difflib.get_close_matches(name.partition("[")[0].strip(), paths, 1, _LIKENESS))


def _lacks_bounds(action: Tree) -> bool:
    reals = [leaf for leaf in leaves(action).values() if isinstance(leaf, Real)]
    return any(np.any(np.abs(bound) > UNBOUNDED) for x in reals for bound in (x.low, x.high))


def _has_same_spaces(spec: EnvSpec, trained: EnvSpec) -> bool:
    """Whether `trained` is a way of reading the spaces of `spec`, the actions' bounds aside."""

    def outline(nest: Tree) -> Tree:
        return map_leaves(lambda _, leaf: leaf.shape, nest)

    def is_reading(own: Leaf, other: Leaf) -> bool:
        has_same_type = own.dtype == other.dtype or {own.dtype, other.dtype} == {"bool", "int8"}
        if isinstance(other, Entities):
            return has_same_type
        if isinstance(own, Image) or isinstance(other, Image):
            return has_same_type and _scale(own) == _scale(other)
        return own == other

    choices = [
        {p: x for p, x in leaves(s.action).items() if isinstance(x, Category)}
        for s in (spec, trained)
    ]
    observed = [leaves(s.observation).values() for s in (spec, trained)]
    return (
        outline((spec.observation, spec.action)) == outline((trained.observation, trained.action))
        and choices[0] == choices[1]
        and all(map(is_reading, *observed, strict=True))
    )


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
    channels_first = layout == "channels_first" and len(leaf.shape) > 2
    return Image(leaf.shape, leaf.dtype, channels_first, _scale(leaf))


def _scale(leaf: Leaf) -> float:
    """What the leaf is divided by as an image."""
    scale = 0.0
    if isinstance(leaf, Image):
        scale = leaf.scale
    elif isinstance(leaf, Category):
        scale = np.max(category_bounds(leaf)[1])
    elif isinstance(leaf, Real) and 0 < np.max(leaf.high) < UNBOUNDED:
        scale = np.max(leaf.high)
    return Image((1, 1), leaf.dtype, scale=scale).scale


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
