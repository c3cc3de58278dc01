"""The form that Unity ML-Agents loads: version 3 of its contract."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..agents.policy import Policy
from ..envs.unity.versions import Engine
from ..utils.errors import MatineeError
from ..utils.specs import Image, Leaf, Real, leaves, map_leaves
from ..utils.trees import batch_concat
from .contract import VERSION, Contract, sensor_leaves
from .forms import Inputs, Outputs, likeliest, sampled
from .lowering import Port, lower
from .nodes import cast, constant
from .portable import portable
from .runtime import Arrays
from .writer import write_model

_PENALTY = 1e9  # on the logit of a forbidden option
_CHOOSERS = {"": sampled, "deterministic_": likeliest}


class UnityForm:
    """Float inputs named for the sensors' places, and a sampled and a deterministic action."""

    def __init__(self, policy: Policy, engine: Engine | None) -> None:
        self.policy, self.engine, self.spec = policy, engine, policy.spec
        self.contract = Contract.of(self.spec)
        self.names = {path: f"obs_{i}" for i, path in enumerate(sensor_leaves(self.spec))}
        self.ports = dict(zip(self.names.values(), map(Port, self.contract.sensors), strict=True))
        used = [self.ports[self.names[path]] for path in leaves(self.spec.visible)]
        if engine is None and any(len(port.shape) == 2 for port in used):
            raise MatineeError(
                "Unity's two engines lay out a sensor with two axes, such as a buffer sensor, "
                "differently, and neither notices a file made for the other. Give the engine "
                "(--engine on the command line): 'barracuda' for com.unity.ml-agents 2.x, or "
                "'sentis' for 3.0 and later."
            )
        self.takes_mask = bool(self.contract.branches)
        if self.takes_mask:
            self.ports["action_masks"] = Port((sum(self.contract.branches),))
        if policy.memory_size:
            self.ports["recurrent_in"] = Port((1, policy.memory_size))

    def build(self) -> Any:
        inputs, results = lower(self._act, self.ports)
        facts: dict[str, Any] = {"version_number": VERSION, "memory_size": self.policy.memory_size}
        if self.contract.continuous:
            facts["continuous_action_output_shape"] = self.contract.continuous
        if self.contract.branches:
            facts["discrete_action_output_shape"] = self.contract.branches
        outputs = {name: constant([value]) for name, value in facts.items()}
        for name, node in results.items():
            outputs[name] = cast(node, np.int64) if "discrete" in name else node
        return write_model(inputs, portable(outputs))

    def feed(self, inputs: Inputs) -> Arrays:
        arrays = {name: np.ones((len(inputs.mask), *x.shape)) for name, x in self.ports.items()}
        arrays |= {"action_masks": inputs.mask, "recurrent_in": inputs.memory[:, None]}
        values = leaves(inputs.observation)
        for path, leaf in leaves(self.spec.visible).items():
            x, shape = values[path], self.ports[self.names[path]].shape
            if isinstance(leaf, Image):
                x = (np.moveaxis(x, 3, 1) if _is_channel_last(leaf) else x) / leaf.scale
            elif len(shape) == 2 and self.engine == "barracuda":
                x = x.reshape(len(x), *shape[::-1]).swapaxes(1, 2)
            arrays[self.names[path]] = x.reshape(len(x), *shape)
        return {name: arrays[name].astype(np.float32) for name in self.ports}

    def read(self, results: Arrays) -> Outputs:
        def action(prefix: str) -> Arrays:
            places = self.policy.layout.slices
            return {
                path: results[f"{prefix}{_kind(leaf)}_actions"][:, places[path]]
                for path, leaf in leaves(self.spec.action).items()
                if places[path].stop > places[path].start
            }

        memory = results["recurrent_out"][:, 0] if self.policy.memory_size else None
        return Outputs(action("deterministic_"), action(""), memory)

    def _act(self, inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        batch, size = inputs["obs_0"].shape[0], self.policy.memory_size

        def sense(path: str, leaf: Leaf) -> jax.Array:
            x = inputs[self.names[path]]
            if isinstance(leaf, Image):
                x = (jnp.moveaxis(x, 1, 3) if _is_channel_last(leaf) else x) * leaf.scale
            elif x.ndim == 3 and self.engine == "barracuda":
                x = x.swapaxes(1, 2)  # its importer has swapped the axes, but not the data
            return x.reshape(batch, *leaf.shape)

        memory = inputs["recurrent_in"].reshape(batch, size) if size else jnp.zeros((batch, 0))
        everything = jnp.ones((batch, self.spec.mask_size), bool)
        observation = map_leaves(sense, self.spec.visible)
        distribution, memory = self.policy.distribution(observation, everything, memory)
        if self.takes_mask:  # here, since a game may forbid options that it allowed in training
            allowed = inputs["action_masks"]
            logits = distribution.logits * allowed - (1 - allowed) * _PENALTY
            distribution = dataclasses.replace(distribution, logits=logits)

        results = {"recurrent_out": memory[:, None]} if size else {}
        for prefix, choose in _CHOOSERS.items():
            action = choose(distribution)
            values, specs = (
                leaves(self.policy.layout.to_environment(action)),
                leaves(self.spec.action),
            )
            if self.contract.continuous:
                reals = [values[path] for path, leaf in specs.items() if isinstance(leaf, Real)]
                results[f"{prefix}continuous_actions"] = batch_concat(reals)
            if self.contract.branches:
                results[f"{prefix}discrete_actions"] = action.discrete
        return results


def _is_channel_last(leaf: Image) -> bool:
    return len(leaf.shape) == 3 and not leaf.channels_first


def _kind(leaf: Leaf) -> str:
    return "continuous" if isinstance(leaf, Real) else "discrete"
