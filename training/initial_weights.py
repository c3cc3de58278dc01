"""`init_from`: another run's weights, in a network that computes what they were trained for."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..agents.agent import Agent
from ..agents.model import Model
from ..agents.sac.agent import SAC
from ..agents.sac.defaults import LEAST_TEMPERATURE
from ..agents.selection import Selection
from ..storage.checkpoints import as_tree, read_arrays, read_meta, read_part
from ..storage.migrations import agent_as_run
from ..storage.record import code_in, same_code
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec, Real, Tree, leaves
from ..utils.statistics import RunningStatistics
from .config import describe_agent
from .loading import find_checkpoint, reward_unit_of
from .settings import RunSettings

_INHERITED = "hidden", "activation", "layer_norm", "initial_std", "bins"
_BEFORE_HIDDEN_LAYERS = "encoder", "memory", "goal", "privileged"
# Weights of the same shapes mean something else if one of these differs, by the weights' stage.
_MEANINGFUL = {
    "body": ("activation", "layer_norm", "residual"),
    "encoder": ("encoder",),
    "memory": ("memory",),
    "statistics": ("observation_limit",),
    "head": ("action_scale", "squash"),
}
# Where only one of the two agents shares its encoder, this is the source's name for ours.
_OTHER_ENCODER = {
    "shared_encoder": "actor_encoder",
    "actor_encoder": "shared_encoder",
    "critic_encoder": "shared_encoder",
}


def with_network_of(source: Path, agent: Agent, only: Collection[str] = ()) -> Agent:
    """`agent` with the source's values for the network's settings that it leaves open.

    If it takes `only` weights that come before the hidden layers, it chooses those layers itself.
    """
    theirs = agent_as_run(read_meta(find_checkpoint(source))["agent"])
    if agent.normalize_observations and not theirs["rescale_observations"]:
        agent = dataclasses.replace(agent, rescale_observations=False)  # as its statistics are
    if only and all(name.endswith(_BEFORE_HIDDEN_LAYERS) for name in only):
        return agent
    names = [*_INHERITED, *(["critic_hidden"] if agent.hidden is None else [])]
    taken = [name for name in names if name in theirs and hasattr(agent, name)]
    if isinstance(agent, SAC):  # a hot start would undo what the weights have learned
        agent = agent.with_defaults(initial_temperature=LEAST_TEMPERATURE)
    return agent.with_defaults(**{x: theirs[x] for x in taken if not code_in(theirs[x])})


def initial_model(
    agent: Agent, like: Model, settings: RunSettings
) -> Callable[[Model], Model] | None:
    """From a seed's new model to the one that it starts with; None without `init_from`."""
    if not (source := settings.init_from):
        return None
    checkpoint, taken = find_checkpoint(source), like.select(settings.init_only or like.params)
    _check_frozen(like, taken)
    if like.frozen.has_returns:
        _check_frozen_critic(source, agent)
    if not settings.init_only:
        model = read_part(checkpoint, "model", like)
        _check_meaning(source, agent, [name for names in _MEANINGFUL.values() for name in names])
        return lambda _: model
    roles = like.network.roles
    stages = {roles[name].stage for name in taken.groups if name in roles}
    names = [name for stage in sorted(stages) for name in _MEANINGFUL[stage]]
    if taken.leaves:
        scaling = ["rescale_observations", *_MEANINGFUL["statistics"]]
        names += ["normalize_observations", *(scaling if agent.normalize_observations else ())]
    _check_meaning(source, agent, names)
    theirs = _read_selection(checkpoint, like, taken)
    return lambda fresh: fresh.with_selection_of(theirs, taken)


def _check_frozen(like: Model, taken: Selection) -> None:
    if random := [name for name in like.frozen.groups if name not in taken.groups]:
        raise MatineeError(
            f"freeze includes {random[0]}, which init_only does not take, so it would stay random."
        )
    if like.frozen.groups and like.params_for(lambda _: True).keys() <= set(like.frozen.groups):
        raise MatineeError("freeze leaves no weights to learn. To try a policy, use evaluate.")


def _check_frozen_critic(source: Path, agent: Agent) -> None:
    """Each run finds its own unit of rewards, and only a head that learns can follow that."""
    _check_meaning(source, agent, ["reward_weight", "rescale_rewards"])
    checkpoint = find_checkpoint(source)
    if (unit := reward_unit_of(checkpoint, read_meta(checkpoint))()) != 1:
        raise MatineeError(
            f"The critic of {source} counts rewards in units of {unit:.3g}, and this run would "
            "find another unit, so the values of a frozen critic_head would be wrong. "
            "Freeze critic_body, and let the head learn."
        )


def _check_meaning(source: Path, agent: Agent, names: list[str]) -> None:
    ours, theirs = describe_agent(agent), agent_as_run(read_meta(find_checkpoint(source))["agent"])
    for name in (name for name in names if name in ours and name in theirs):
        if not _agree(ours[name], theirs[name]):
            raise MatineeError(
                f"The weights of {source} were trained with {name} {_text(theirs[name])}, and "
                f"would mean something else with {_text(ours[name])}. Give this agent the same."
            )


def _read_selection(checkpoint: Path, like: Model, taken: Selection) -> Model:
    """A model that has the `taken` arrays alone. The source may differ in all the others."""
    saved = read_arrays(checkpoint, "model")

    def within(path: str) -> dict[str, Any]:
        return {key[len(path) :]: x for key, x in saved.items() if key.startswith(f"{path}/")}

    def read(path: str, shapes: Tree, other_path: str | None = None) -> Tree:
        arrays = within(path) or (within(other_path) if other_path else {})
        return as_tree(checkpoint, {path + key: x for key, x in arrays.items()}, {path: shapes})[
            path
        ]

    def groups(path: str, shapes: dict[str, Tree]) -> dict[str, Tree]:
        return {
            name: read(f"{path}/{name}", x, f"{path}/{_OTHER_ENCODER.get(name, name)}")
            for name, x in shapes.items()
            if name in taken.groups
        }

    statistics = like.statistics
    if paths := statistics.mean.keys() & taken.leaves:
        statistics = read("statistics", _their_statistics(checkpoint, statistics, paths))
    return dataclasses.replace(
        like,
        params=groups("params", like.params),
        collections={
            kind: groups(f"collections/{kind}", x) for kind, x in like.collections.items()
        },
        statistics=statistics,
        returns=read("returns", like.returns) if taken.has_returns and like.returns else None,
        magnitudes={
            path: read(f"magnitudes/{path}", x)
            for path, x in like.magnitudes.items()
            if path in taken.leaves
        },
    )


def _their_statistics(
    checkpoint: Path, ours: RunningStatistics, paths: Collection[str]
) -> RunningStatistics:
    """The shapes of the source's statistics, which must cover these leaves of ours."""
    specs = leaves(EnvSpec.from_json(read_meta(checkpoint)["spec"]).observation)
    theirs = {path: np.zeros(x.shape) for path, x in specs.items() if isinstance(x, Real)}
    for path in sorted(paths):
        if path not in theirs or theirs[path].shape != ours.mean[path].shape:
            raise MatineeError(
                f"The weights of {checkpoint} were trained without the observation leaf {path!r} "
                f"of the shape {ours.mean[path].shape}, which they would read here. Their real "
                f"leaves were { ({path: x.shape for path, x in theirs.items()}) }."
            )
    return jax.eval_shape(lambda: RunningStatistics.init(theirs, rescale=bool(ours.exponents)))


def _agree(ours: Any, theirs: Any) -> bool:
    return same_code(ours, theirs) if code_in(ours) or code_in(theirs) else ours == theirs


def _text(value: Any) -> str:
    return code_in(value) or str(value)
