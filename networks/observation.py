"""The encoder of a whole observation, built from its spec."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..utils.backend.layers import fast_convolutions
from ..utils.errors import MatineeError
from ..utils.signatures import signature
from ..utils.specs import (
    Category,
    Entities,
    Image,
    Tree,
    find,
    join,
    leaves,
    map_leaves,
)
from ..utils.trees import batch_concat
from .catalogue import Encoder, modules_by_prefix
from .entities import EntityEncoder, real_rows
from .images import ImageEncoder, default_image_encoder
from .mlp import MLP
from .preparation import for_modules, one_hot_codes, with_gain

# What a module's `__call__` may name its mode, and the value that means training.
_TRAINING = {"train": True, "training": True, "is_training": True, "deterministic": False}


@dataclass(frozen=True)
class _Sealed:
    """A field that Flax can hash, and in which it neither freezes dicts nor adopts modules."""

    value: Any

    def __hash__(self) -> int:
        return hash(tuple(leaves(self.value)))


class _Job(NamedTuple):
    module: nn.Module
    prefix: str
    paths: tuple[str, ...]  # the leaves that it encodes


class ObservationEncoder(nn.Module):
    """A batch of observations to features [B, F].

    By default, images go through a convolution stack chosen from their size, categories become
    one-hot, real values are flattened, and entity sets come last, through attention with all
    of those as context. `encoder` replaces any of that; docs/encoders.md lists its forms. `width`
    is the output of an image encoder that is given by name or chosen by default.

    Example:
        spec = {"camera": Image((32, 32, 3)), "tool": Category(3)}
        encoder = ObservationEncoder(spec, {"camera": "impala"}, width=64)
        batch = {"camera": jnp.zeros((1, 32, 32, 3), "uint8"), "tool": jnp.array([2])}
        features, variables = encoder.init_with_output(key, batch)  # [1, 64 + 3]
    """

    spec: Tree
    encoder: Any = None
    width: int = 256
    dtype: DTypeLike = jnp.float32  # of images, one-hot codes and entities

    def __post_init__(self) -> None:
        if not isinstance(self.spec, _Sealed):
            object.__setattr__(self, "spec", _Sealed(self.spec))
        if not isinstance(self.encoder, _Sealed):
            object.__setattr__(self, "encoder", _Sealed(self.encoder))
        super().__post_init__()

    @nn.compact
    def __call__(
        self, observation: Tree, train: bool = False, gains: Mapping[str, jax.Array] | None = None
    ) -> jax.Array:
        """Takes observations as `Model.prepare` gives them. Keys beyond the spec are ignored.

        `gains` multiply the last axis of images and entities, on their way to a built-in encoder.
        """
        spec = self.spec.value
        specs, raw = leaves(spec), leaves(map_leaves(lambda _path, _leaf, x: x, spec, observation))
        prepared = for_modules(spec, observation, self.dtype)
        values = leaves(prepared)
        jobs = _jobs(spec, modules_by_prefix(self.encoder.value, self.width), self.width)
        taken = {path for job in jobs for path in job.paths}
        features = {
            path: one_hot_codes(leaf, values[path], self.dtype)
            if isinstance(leaf, Category)
            else values[path]
            for path, leaf in specs.items()
            if path not in taken
        }

        def gained(path: str) -> jax.Array:
            return with_gain(specs[path], values[path], (gains or {}).get(path))

        attention = []
        for module, prefix, paths in jobs:
            # A deep copy has weights of its own, however often the module has been passed in.
            module = module.copy(parent=self, name=_name(paths[0]))
            if isinstance(module, EntityEncoder):
                attention.append((module, paths))
            else:
                batch = values[paths[0]].shape[0]
                is_built_in = isinstance(module, ImageEncoder)
                inputs = gained(prefix) if is_built_in else _subtree(prepared, prefix)
                features[paths[0]] = _encode(module, inputs, batch, train)
        parts = [features[path] for path in specs if path in features]
        context = batch_concat(parts) if any(math.prod(x.shape[1:]) for x in parts) else None
        for module, paths in attention:
            present = [real_rows(raw[path], specs[path].padding) for path in paths]
            lists = [gained(path) for path in paths]
            parts.append(module(lists, context, jnp.concatenate(present, axis=1)))
        return batch_concat(parts)


def served_paths(module: nn.Module, spec: Tree, prefix: str) -> tuple[str, ...]:
    """The leaves under `prefix`; for an encoder of images or entities, those of its kind."""
    paths = find(spec, [prefix], "observation")
    if not isinstance(module, ImageEncoder | EntityEncoder):
        return paths
    kind, specs = Image if isinstance(module, ImageEncoder) else Entities, leaves(spec)
    return tuple(path for path in paths if isinstance(specs[path], kind))


def takes_width(spec: Tree, encoder: Encoder) -> bool:
    """Whether an `ObservationEncoder`'s `width` has a part in its result."""
    one, other = (modules_by_prefix(encoder, width) for width in (1, 2))
    served = {path for prefix, module in one.items() for path in served_paths(module, spec, prefix)}
    return any(one[prefix] != other[prefix] for prefix in one) or any(
        _default_for(leaf, 1).width == 1
        for path, leaf in leaves(spec).items()
        if isinstance(leaf, Image) and path not in served
    )


def _default_for(leaf: Image, width: int) -> ImageEncoder:
    picture = leaf.shape[-3:]
    return default_image_encoder(min(picture[-2:] if leaf.channels_first else picture[:2]), width)


def _jobs(spec: Tree, modules: Mapping[str, nn.Module], width: int) -> list[_Job]:
    """Which module encodes which leaves: first the given ones, then the defaults."""
    free, jobs = leaves(spec), []
    for prefix, module in modules.items():
        paths = served_paths(module, spec, prefix)
        if not paths and isinstance(module, ImageEncoder | EntityEncoder):
            kind = "Image" if isinstance(module, ImageEncoder) else "Entities"
            raise MatineeError(
                f"{type(module).__name__} encodes {kind} leaves, but "
                f"{repr(prefix) if prefix else 'the observation'} has none. The observation "
                f"is {spec}. Declare the leaf as {kind}, or choose another encoder."
            )
        if isinstance(module, MLP) and paths != (prefix,):
            raise MatineeError(
                f"An MLP takes one array, not the leaves {', '.join(paths)}. Give it one path, "
                f"as in {{{paths[0]!r}: ...}}, or size the layers that follow with `hidden`."
            )
        for path in paths:
            if free.pop(path, None) is None:
                raise MatineeError(f"Two encoders are given for the leaf {path!r}. Keep one.")
        if isinstance(module, ImageEncoder):
            jobs += [_Job(module, path, (path,)) for path in paths]
        else:
            jobs.append(_Job(module, prefix, paths))
    for path, leaf in free.items():
        if isinstance(leaf, Image):
            jobs.append(_Job(_default_for(leaf, width), path, (path,)))
    if lists := tuple(path for path, leaf in free.items() if isinstance(leaf, Entities)):
        jobs.append(_Job(EntityEncoder(parent=None), "", lists))
    return jobs


def _name(path: str) -> str:
    """Slashes separate the scopes of weights, so dots take their place."""
    return join("encoder", path).replace(".", "..").replace("/", ".")


def _subtree(nest: Tree, prefix: str) -> Tree:
    """The part of a tree at a path. A key may have a slash of its own."""
    if not prefix:
        return nest
    children = nest.items() if isinstance(nest, dict) else enumerate(nest)
    for key, child in children:
        if f"{prefix}/".startswith(f"{key}/"):
            return _subtree(child, prefix[len(str(key)) + 1 :])
    return {key: child for key, child in nest.items() if str(key).startswith(f"{prefix}/")}


def _encode(module: nn.Module, inputs: Tree, batch: int, train: bool) -> jax.Array:
    parameters = signature(module.__call__).parameters
    mode = {name: train == value for name, value in _TRAINING.items() if name in parameters}
    with fast_convolutions():
        output = module(inputs, **mode)
    is_float = isinstance(output, jax.Array) and jnp.issubdtype(output.dtype, jnp.floating)
    if not is_float or output.shape[:1] != (batch,):
        found = jax.tree.map(
            lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x, output
        )
        raise MatineeError(
            f"The encoder {type(module).__name__} must return one float array of the shape "
            f"[batch, ...], but for a batch of {batch} it returned {found}."
        )
    return output
