"""Random draws that can be traced without a key, and become ONNX's random operators."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from .nodes import Node, cast
from .tensors import Tensor, view

_normal, _choice = Primitive("normal_like"), Primitive("multinomial")
_normal.def_abstract_eval(lambda x: x)
_choice.def_abstract_eval(lambda x: jax.core.ShapedArray((x.shape[0], 1), np.int32))


def normal_like(x: jax.Array) -> jax.Array:
    return _normal.bind(x)


def multinomial(logits: jax.Array) -> jax.Array:
    """An index [B, 1] from `logits` [B, options]."""
    return _choice.bind(logits)


# Neither has a seed: in Sentis, equal seeds would make the branches choose alike.
def _lower_normal(x: Tensor, **_: Any) -> Tensor:
    return view(Node("RandomNormalLike", (x.whole(),), x.shape, {"dtype": np.dtype("float32")}))


def _lower_choice(logits: Tensor, *, shape: Any, **_: Any) -> Tensor:
    whole = np.dtype("int64")
    node = Node("Multinomial", (logits.whole(),), shape, {"dtype": whole, "sample_size": 1}, whole)
    return view(cast(node, np.float32))


RULES: dict[str, Callable[..., Any]] = {_normal.name: _lower_normal, _choice.name: _lower_choice}
