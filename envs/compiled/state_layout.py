"""A JAX environment's state as a list of plain arrays, whose types never change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...utils.errors import MatineeError
from ...utils.specs import Tree
from ...utils.trees import is_key


class StateLayout(NamedTuple):
    """The structure of a state, and the shape and type of each of its leaves.

    Checkpoints hold neither typed keys nor empty arrays, so the first are packed as their bits and
    the second are left out.
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, state: Tree) -> StateLayout:
        leaves, structure = jax.tree.flatten(state)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def widened(self, state: Tree) -> StateLayout:
        """The layout that also holds `state`: a reset's 0 and a step's 0.5 make a float."""
        if (structure := jax.tree.structure(state)) != self.structure:
            raise MatineeError(
                "The environment's state must keep its structure, but reset gives "
                f"{self.structure}, and later it is {structure}."
            )
        leaves = []
        for old, (path, new) in zip(self.leaves, jax.tree.leaves_with_path(state), strict=True):
            if old.shape != new.shape or is_key(old) != is_key(new):
                raise MatineeError(
                    f"state{jax.tree_util.keystr(path)} is {old.dtype}{list(old.shape)} after "
                    f"reset but {new.dtype}{list(new.shape)} later. Make them agree."
                )
            dtype = old.dtype if is_key(old) else jnp.result_type(old.dtype, new.dtype)
            leaves.append(jax.ShapeDtypeStruct(old.shape, dtype))
        return StateLayout(self.structure, tuple(leaves))

    def pack(self, state: Tree) -> list[jax.Array]:
        return [
            jax.random.key_data(x) if is_key(leaf) else x.astype(leaf.dtype)
            for leaf, x in zip(self.leaves, jax.tree.leaves(state), strict=True)
            if leaf.size
        ]

    def unpack(self, arrays: Sequence[jax.Array]) -> Tree:
        remaining = iter(arrays)

        def restore(leaf: jax.ShapeDtypeStruct) -> jax.Array:
            if not leaf.size:
                return jnp.zeros(leaf.shape, leaf.dtype)
            return jax.random.wrap_key_data(next(remaining)) if is_key(leaf) else next(remaining)

        return self.structure.unflatten([restore(leaf) for leaf in self.leaves])


def as_arrays(state: Tree) -> Tree:
    """`state` with JAX arrays for its Python and NumPy numbers."""
    try:
        return jax.tree.map(jnp.asarray, state)
    except TypeError as error:
        raise MatineeError(
            "The environment's state must hold only numbers and arrays, within dicts, tuples, "
            f"lists or classes registered with JAX. {error}"
        ) from error
