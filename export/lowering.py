"""A JAX function as ONNX nodes: it is traced with a symbolic batch, and its jaxpr interpreted."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from ..utils.errors import MatineeError
from . import layer_rules, noise, scalar_rules, shape_rules
from .nodes import BATCH, FLOAT, Node, UnsupportedError, cast, constant, dims, is_batch
from .tensors import Tensor, filled, view

# A rule takes tensors and the primitive's parameters, with `types` of the inputs and the `shape`
# of the result.
_RULES = {**scalar_rules.RULES, **shape_rules.RULES, **layer_rules.RULES, **noise.RULES}
# These rules work constants out in NumPy, which spares a compilation each.
_FOLDING = {*scalar_rules.RULES, *shape_rules.RULES}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "custom_vmap_call"}


class Port(NamedTuple):
    """An input or output of a file. `shape` leaves out the batch."""

    shape: tuple[int, ...]
    dtype: Any = FLOAT


class _Failure(NamedTuple):
    use: str
    place: str = ""


def lower(
    function: Callable[[dict[str, jax.Array]], dict[str, jax.Array]], ports: Mapping[str, Port]
) -> tuple[dict[str, Node], dict[str, Node]]:
    """The nodes of the inputs, and of the results in float32, of a function of named batches."""
    shapes = {
        name: jax.ShapeDtypeStruct((BATCH, *shape), jax.dtypes.canonicalize_dtype(dtype))
        for name, (shape, dtype) in ports.items()
    }
    try:
        traced, results = jax.make_jaxpr(function, return_shape=True)(shapes)
    except (core.InconclusiveDimensionOperation, TypeError) as error:
        raise MatineeError(
            "The policy cannot be traced for a batch of any size. Its encoder must not branch on "
            f"the batch size, loop over it or hand it to NumPy. JAX says: {error}"
        ) from error
    inputs = {
        name: Node("Input", (), (BATCH, *shape), {"name": name}, np.dtype(dtype))
        for name, (shape, dtype) in ports.items()
    }
    values = _run(traced, [view(cast(inputs[name], FLOAT)) for name in sorted(inputs)])
    for value in values:
        if isinstance(value, _Failure):
            raise MatineeError(
                f"The policy cannot be exported: it uses the JAX primitive {value.use}. "
                f"Change the code at {value.place}."
            )
    return inputs, {
        name: _tensor(x).whole() for name, x in zip(sorted(results), values, strict=True)
    }


def _run(program: Any, arguments: Sequence[Any]) -> list[Any]:
    """Each value is a tensor, a constant array, or a failure that counts if an output needs it."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        try:
            results = _apply(equation, [read(atom) for atom in equation.invars])
        except UnsupportedError as reason:
            results = [_Failure(f"{equation.primitive.name!r} {reason}")] * len(equation.outvars)
        for variable, result in zip(equation.outvars, results, strict=True):
            if isinstance(result, _Failure) and not result.place:  # as within JAX's own functions
                result = result._replace(place=source_info_util.summarize(equation.source_info))
            shape = variable.aval.shape
            values[variable] = filled(0, shape) if 0 in shape else result
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    inputs, outputs = ([v.aval for v in side] for side in (equation.invars, equation.outvars))
    if primitive.name in _CALLS:
        return _run(
            next(params[k] for k in ("jaxpr", "call_jaxpr", "call") if k in params), operands
        )
    failures = [x for x in operands if isinstance(x, _Failure)]
    if failures or all(0 in output.shape for output in outputs):
        return [failures[0] if failures else None] * len(outputs)
    if primitive.name == "scan":
        return _unroll(params, operands, inputs, outputs)
    if primitive.name == "cond" and (index := _tensor(operands[0]).node.number) is not None:
        return _run(params["branches"][int(index)], operands[1:])

    is_fixed = not any(is_batch(size) for aval in inputs + outputs for size in aval.shape)
    is_known = all(not isinstance(x, Tensor) or x.node.value is not None for x in operands)
    is_cheap = primitive.name in _FOLDING and all(a.dtype == FLOAT for a in inputs + outputs)
    if is_fixed and is_known and not is_cheap and primitive.name != "dim_as_value":
        pairs = zip(operands, inputs, strict=True)
        arrays = [np.asarray(x.value, a.dtype) if isinstance(x, Tensor) else x for x, a in pairs]
        result = primitive.bind(*arrays, **params)
    elif primitive.name in _RULES:
        context = {"types": [aval.dtype for aval in inputs], "shape": dims(outputs[0].shape)}
        result = _RULES[primitive.name](*map(_tensor, operands), **params | context)
    else:
        raise UnsupportedError("on its input, which has no ONNX form here")
    return result if primitive.multiple_results else [result]


def _unroll(params: Any, operands: list[Any], inputs: list[Any], outputs: list[Any]) -> list[Any]:
    """A scan, step by step, since Unity has no loops. Its operands: fixed, carried, scanned."""
    body = params["jaxpr"]
    unscanned = sum(a.ndim == b.ndim for a, b in zip(inputs, body.in_avals, strict=True))
    carried = sum(a.ndim == b.ndim for a, b in zip(outputs, body.out_avals, strict=True))
    fixed, carry = operands[: unscanned - carried], operands[unscanned - carried : unscanned]
    rows = [shape_rules.unstack(_tensor(x), axis=0) for x in operands[unscanned:]]
    direction, steps = -1 if params["reverse"] else 1, []
    for step in range(params["length"])[::direction]:
        results = _run(body, [*fixed, *carry, *(row[step] for row in rows)])
        if failures := [x for x in results if isinstance(x, _Failure)]:
            return failures[:1] * len(outputs)
        carry = results[:carried]
        steps.append(map(_tensor, results[carried:]))
    return [*carry, *(shape_rules.stack(*x, axis=0) for x in zip(*steps[::direction], strict=True))]


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else view(constant(value))
