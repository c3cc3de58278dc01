"""The elementwise primitives. Integers and truth values are carried as float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from .nodes import UnsupportedError
from .tensors import Tensor, elementwise

add, sub, mul, div, less, where, absolute, floor, exp = (
    functools.partial(elementwise, op)
    for op in ("Add", "Sub", "Mul", "Div", "Less", "Where", "Abs", "Floor", "Exp")
)
_RENAMED = {
    **{name: name.title() for name in ("add", "sub", "mul", "max", "min", "pow", "abs", "sign")},
    **{name: name.title() for name in ("exp", "log", "sqrt", "floor", "ceil")},
    **{name: name.title() for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: name.title() for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "add_any": "Add",
    "logistic": "Sigmoid",
    "lt": "Less",
}


def differs(x: Tensor, y: Tensor | float) -> Tensor:
    """For numbers other than NaN. Opset 9 has no Equal for floats."""
    return less(0, absolute(sub(x, y)))


def _opposite(test: Callable[..., Tensor], x: Tensor, y: Any, *, types: Any, **_: Any) -> Tensor:
    """True where `test` is false, unless an operand is NaN."""
    result = sub(1, test(x, y))
    if jnp.issubdtype(types[0], jnp.floating):
        return mul(mul(result, elementwise("IsNumber", x)), elementwise("IsNumber", y))
    return result


def clamp(low: Tensor | float, x: Tensor, high: Tensor | float) -> Tensor:
    return elementwise("Min", elementwise("Max", x, low), high)


def _truncate(x: Tensor) -> Tensor:
    return mul(elementwise("Sign", x), floor(absolute(x)))


def _convert(x: Tensor, *, types: Any, new_dtype: Any, **_: Any) -> Tensor:
    if jnp.issubdtype(new_dtype, jnp.inexact) and jnp.dtype(new_dtype).itemsize < 4:
        raise UnsupportedError(
            f"to {jnp.dtype(new_dtype)}. Files compute in float32: leave `dtype` unset in the "
            "encoder's layers, and use the agent's `precision` setting"
        )
    if new_dtype == bool and types[0] != bool:  # noqa: E721
        return sub(1, _opposite(differs, x, 0, types=types))
    return _truncate(x) if types[0].kind == "f" and jnp.dtype(new_dtype).kind in "iu" else x


def _round(x: Tensor, *, rounding_method: Any, **_: Any) -> Tensor:
    if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO:
        return _truncate(add(x, mul(elementwise("Sign", x), 0.5)))
    below = floor(x)
    rest, is_odd = sub(x, below), sub(below, mul(floor(mul(below, 0.5)), 2))
    return add(below, where(differs(rest, 0.5), less(0.5, rest), is_odd))


def _power(x: Tensor, *, y: int, **_: Any) -> Tensor:
    """By multiplication, since a GPU's Pow may fail on negative numbers."""
    if y <= 0:
        return div(1, _power(x, y=-y)) if y else where(1, 1, x)
    if y == 1:
        return x
    half = _power(x, y=y // 2)
    return mul(mul(half, half), x) if y % 2 else mul(half, half)


def _erf(x: Tensor, **_: Any) -> Tensor:
    """Within 1.5e-7 (Abramowitz and Stegun, 7.1.26). Barracuda 2 has no Erf."""
    t = div(1, add(mul(absolute(x), 0.3275911), 1))
    series = mul(t, 1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = mul(add(series, coefficient), t)
    return mul(elementwise("Sign", x), sub(1, mul(series, exp(mul(mul(x, x), -1)))))


def _select(which: Tensor, *cases: Tensor, **_: Any) -> Tensor:
    if len(cases) == 2:
        return where(which, cases[1], cases[0])
    result = cases[0]
    for index, case in enumerate(cases[1:]):
        result = where(less(index, which), case, result)
    return result


def _logical(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(*operands: Tensor, types: Any, **_: Any) -> Tensor:
        if types[0].kind != "b":
            raise UnsupportedError("on the bits of integers, which has no ONNX form here")
        return rule(*operands)

    return checked


def _renamed(op: str, *operands: Tensor, **_: Any) -> Tensor:
    return elementwise(op, *operands)


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_renamed, op) for name, op in _RENAMED.items()},
    **dict.fromkeys(("copy", "stop_gradient", "name"), lambda x, **_: x),
    "and": _logical(mul),
    "or": _logical(functools.partial(elementwise, "Max")),
    "xor": _logical(lambda x, y: absolute(sub(x, y))),
    "not": _logical(lambda x: sub(1, x)),
    "gt": lambda x, y, **_: less(y, x),
    "ge": functools.partial(_opposite, less),
    "le": lambda x, y, **p: _opposite(less, y, x, **p),
    "eq": functools.partial(_opposite, differs),
    "ne": lambda x, y, **p: sub(1, _opposite(differs, x, y, **p)),
    "is_finite": lambda x, **_: less(absolute(x), jnp.inf),
    "neg": lambda x, **_: mul(x, -1),
    "div": lambda x, y, types, **_: _truncate(div(x, y)) if types[0].kind in "iu" else div(x, y),
    "rem": lambda x, y, **_: sub(x, mul(y, _truncate(div(x, y)))),
    "square": lambda x, **_: mul(x, x),
    "rsqrt": lambda x, **_: div(1, elementwise("Sqrt", x)),
    "exp2": lambda x, **_: elementwise("Pow", 2, x),
    "expm1": lambda x, **_: sub(exp(x), 1),
    "log1p": lambda x, **_: elementwise("Log", add(x, 1)),
    "erf": _erf,
    "erfc": lambda x, **_: sub(1, _erf(x)),
    "clamp": lambda low, x, high, **_: clamp(low, x, high),
    "convert_element_type": _convert,
    "integer_pow": _power,
    "round": _round,
    "select_n": _select,
}
