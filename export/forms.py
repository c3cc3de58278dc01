"""What the two kinds of file share, and the generic one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ..agents.policy import Policy
from ..networks.distributions import Hybrid
from ..utils.actions import Action
from ..utils.errors import MatineeError
from ..utils.specs import MASK, Leaf, Tree, join, leaves, map_leaves, stored_dtype
from .lowering import Port, lower
from .nodes import cast
from .noise import multinomial, normal_like
from .runtime import Arrays
from .writer import write_model


class Inputs(NamedTuple):
    """A batch as the policy takes it, but with a mask over all options in any case."""

    observation: Tree
    mask: Any
    memory: Any


class Outputs(NamedTuple):
    """A file's results, with each action as a flat array [B, elements] per leaf."""

    action: Arrays
    sampled: Arrays | None
    memory: Any


class Form(Protocol):
    """A way to name and lay out a policy's inputs and outputs."""

    takes_mask: bool

    def build(self) -> Any:
        """The `onnx.ModelProto`."""

    def feed(self, inputs: Inputs) -> Arrays:
        """The arrays that the file's user would pass."""

    def read(self, results: Arrays) -> Outputs:
        """What the file's results mean."""


def likeliest(distribution: Hybrid) -> Action:
    discrete = _per_branch(lambda logits: logits.argmax(1, keepdims=True), distribution)
    return Action(distribution.mode().continuous, discrete)


def sampled(distribution: Hybrid) -> Action:
    noise = jnp.concatenate(
        [normal_like(distribution.mean), jnp.zeros_like(distribution.logits)], 1
    )
    return Action(distribution.sample(noise).continuous, _per_branch(multinomial, distribution))


def _per_branch(choose: Callable[[jax.Array], jax.Array], distribution: Hybrid) -> jax.Array:
    """One operator on a matrix for each branch, as in Unity's own models."""
    if not distribution.layout.branches:
        return distribution.logits.astype(jnp.int32)
    branches = jax.lax.split(distribution.logits, distribution.layout.branches, axis=1)
    return jnp.concatenate([choose(logits) for logits in branches], axis=1)


class GenericForm:
    """One input per observation leaf and one output per action leaf, named by their paths."""

    def __init__(self, policy: Policy, sample: bool) -> None:
        self.policy, self.spec, self.takes_mask = policy, policy.spec, policy.spec.mask_size > 0
        self.choosers = {"action": likeliest} | ({"sampled_action": sampled} if sample else {})
        self.actions = _filled(self.spec.action)
        self.ports = {
            join("observation", path): Port(leaf.shape, _file_dtype(leaf))
            for path, leaf in _filled(self.spec.visible).items()
        }
        if self.takes_mask:
            self.ports[MASK] = Port((self.spec.mask_size,), bool)
        if policy.memory_size:
            self.ports["memory"] = Port((policy.memory_size,))
        if not self.ports:
            raise MatineeError("The policy's observations are empty, but a file needs an input.")

    def build(self) -> Any:
        inputs, results = lower(self._act, self.ports)
        outputs = {
            join(kind, path): cast(results[join(kind, path)], _file_dtype(leaf))
            for kind in self.choosers
            for path, leaf in self.actions.items()
        }
        if self.policy.memory_size:
            outputs["next_memory"] = results["next_memory"]
        return write_model(inputs, outputs)

    def feed(self, inputs: Inputs) -> Arrays:
        arrays = {join("observation", path): x for path, x in leaves(inputs.observation).items()}
        arrays |= {MASK: inputs.mask, "memory": inputs.memory}
        return {name: arrays[name].astype(port.dtype) for name, port in self.ports.items()}

    def read(self, results: Arrays) -> Outputs:
        def action(kind: str) -> Arrays:
            arrays = {path: results[join(kind, path)] for path in self.actions}
            return {path: x.reshape(len(x), -1) for path, x in arrays.items()}

        drawn = action("sampled_action") if "sampled_action" in self.choosers else None
        return Outputs(action("action"), drawn, results.get("next_memory"))

    def _act(self, inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        batch = next(iter(inputs.values())).shape[0]

        def given(name: str, shape: tuple[int, ...], dtype: Any) -> jax.Array:
            return inputs.get(name, jnp.zeros((batch, *shape))).astype(dtype)

        observation = map_leaves(
            lambda path, leaf: given(join("observation", path), leaf.shape, stored_dtype(leaf)),
            self.spec.visible,
        )
        distribution, memory = self.policy.distribution(
            observation, given(MASK, (0,), bool), given("memory", (0,), np.float32)
        )
        results = {"next_memory": memory} if self.policy.memory_size else {}
        for kind, choose in self.choosers.items():
            action = leaves(self.policy.layout.to_environment(choose(distribution)))
            results |= {join(kind, path): action[path] for path in self.actions}
        return results


def _filled(spec: Tree) -> dict[str, Leaf]:
    return {path: leaf for path, leaf in leaves(spec).items() if math.prod(leaf.shape)}


def _file_dtype(leaf: Leaf) -> np.dtype:
    return np.dtype("float32" if np.dtype(leaf.dtype).kind == "f" else leaf.dtype)
