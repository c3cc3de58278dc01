"""Telling two pieces of a user's code apart, such as two lambdas that make environments.

A fingerprint covers the code and the values that it was given or refers to. It leaves out what
differs between runs of one task: seeds, addresses, and the state that the code itself changes.
"""

import dis
import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import gymnasium
import numpy as np

_MOST_FACTS, _MOST_DEPTH, _MOST_SHOWN = 50_000, 24, 4
_PLAIN = type(None), bool, int, float, complex, str, bytes, range, enum.Enum, PurePath, np.generic
_STORES = "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"
_INCIDENTAL = "seed", "render_mode", "_np_random", "_np_random_seed", "_abc_impl"


def fingerprint(code: Any) -> str:
    """A readable name, and then a digest: "Corridor(length=5) 3f9a01c2"."""
    walk = _Walk(_top_module(_core(code)))
    digest = hashlib.sha256("\0".join(walk.facts(code)).encode(errors="replace")).hexdigest()
    return f"{_name(code, walk.tasks)} {digest[:8]}"


def _core(code: Any) -> Any:
    while isinstance(code, functools.partial):
        code = code.func
    return code.unwrapped if isinstance(code, gymnasium.Env) else code


def _top_module(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _name(code: Any, tasks: list[str]) -> str:
    """Of the arguments only numbers are shown, since a text may be a secret."""
    core = _core(code)
    name = tasks[0] if len({*tasks}) == 1 else getattr(core, "__name__", type(core).__name__)
    keywords = code.keywords if isinstance(code, functools.partial) else {}
    shown = [
        f"{key}={value}"
        for key, value in sorted(keywords.items())
        if isinstance(value, int | float) and key not in _INCIDENTAL
    ]
    return f"{name}({', '.join(shown[:_MOST_SHOWN])})" if shown else name


class _Walk:
    """The source of `home`, the user's own package, is read. A library's code counts by name."""

    def __init__(self, home: str) -> None:
        self.tasks: list[str] = []  # the Gymnasium ids that were met
        self._home, self._seen, self._left = home, dict[int, Any](), _MOST_FACTS

    def facts(
        self, value: Any, depth: int = 0, used: frozenset[str] | None = None
    ) -> Iterator[str]:
        """Of a settings object that a function merely refers to, only the `used` names count."""
        self._left -= 1
        if isinstance(value, _PLAIN):
            if isinstance(value, str) and value in gymnasium.registry:
                self.tasks.append(value)
            yield repr(value)
        elif depth < _MOST_DEPTH and self._left > 0 and id(value) not in self._seen:
            self._seen[id(value)] = value
            yield type(value).__name__
            for name, part, names in self._parts(value, used):
                if name not in _INCIDENTAL:
                    yield name
                    yield from self.facts(part, depth + 1, names)

    def _parts(self, value: Any, used: frozenset[str] | None) -> Iterator[tuple[str, Any, Any]]:
        if isinstance(value, types.FunctionType):
            yield from self._of_function(value)
            return
        yield from ((str(name), part, None) for name, part in self._of_other(value, used).items())

    def _of_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any, Any]]:
        yield function.__name__, (function.__defaults__, function.__kwdefaults__), None
        codes = list(_nested(function.__code__))
        outer = {}
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # which is one that has no value yet
                outer[name] = cell.cell_contents
        used = None
        if self._is_own(function):
            names = [name for code in codes for name in code.co_names]
            constants = [x for code in codes for x in code.co_consts if x != function.__doc__]
            constants = [x for x in constants if not isinstance(x, types.CodeType)]
            yield "code", ([code.co_code for code in codes], names, constants), None
            outer |= {
                name: function.__globals__[name] for name in {*names} & {*function.__globals__}
            }
            used = frozenset([*names, *(x for x in constants if isinstance(x, str))])
        changed = _stored(codes)
        # A list that a method refers to is, as a rule, where it records something.
        records = "append" in (used or ()) or codes[0].co_varnames[:1] == ("self",)
        for name, value in sorted(outer.items()):
            if name not in changed and not (records and isinstance(value, list)):
                yield name, value, used

    def _of_other(self, value: Any, used: frozenset[str] | None) -> Mapping[Any, Any]:
        if isinstance(value, np.ndarray) or _top_module(type(value)) == "jaxlib":
            return _of_array(value)
        if isinstance(value, Mapping):
            plain = {key: x for key, x in value.items() if isinstance(key, (*_PLAIN, tuple))}
            return dict(sorted(_only(plain, used).items(), key=lambda pair: str(pair[0])))
        if isinstance(value, tuple | list):
            return dict(enumerate(value))
        if isinstance(value, set | frozenset):
            return dict(enumerate(sorted(repr(x) for x in value if isinstance(x, _PLAIN))))
        if isinstance(value, functools.partial):
            return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
        if isinstance(value, types.MethodType):
            return {"function": value.__func__, "object": value.__self__}
        if isinstance(value, staticmethod | classmethod | property):
            return {"function": value.fget if isinstance(value, property) else value.__func__}
        if isinstance(value, types.ModuleType):
            own = _only(vars(value), used) if used and self._is_own(value) else {}
            return {"name": value.__name__, **own}
        if isinstance(value, type):
            kinds = [kind for kind in reversed(value.__mro__) if self._is_own(kind)]
            members = {name: x for kind in kinds for name, x in vars(kind).items()}
            return {"name": value.__name__, **_settings_among(members, value)}
        if isinstance(value, gymnasium.spaces.Space):
            return {"space": repr(value)}
        own = _only(_settings_among(getattr(value, "__dict__", {}), type(value)), used)
        return {"class": type(value), "name": getattr(value, "__name__", None), **own}

    def _is_own(self, code: Any) -> bool:
        module = code if isinstance(code, types.ModuleType) else sys.modules.get(code.__module__)
        name, path = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
        package = name.partition(".")[0]
        if package in ("gymnasium", "optax", "flax", "jax") or package in sys.stdlib_module_names:
            return package == "__main__"
        return package in (self._home, "__main__") or "-packages" not in (path or "-packages")


def _of_array(array: Any) -> dict[str, Any]:
    if (
        not hasattr(array, "dtype")
        or not isinstance(array.dtype, np.dtype)
        or array.dtype.hasobject
    ):
        return {"name": getattr(array, "__name__", None)}
    return {"shape": array.shape, "digest": hashlib.sha256(np.asarray(array).tobytes()).digest()}


def _only(members: Mapping[Any, Any], used: frozenset[str] | None) -> Mapping[Any, Any]:
    """Those that a function names. If it names none, it takes them whole."""
    return {name: x for name, x in members.items() if name in (used or ())} or members


def _settings_among(members: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The attributes that no method sets once the object has been made."""
    methods = [
        inspect.unwrap(member) if callable(member) else member.fset
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.FunctionType | property) and "init" not in name
    ]
    codes = [code for x in methods if inspect.isfunction(x) for code in _nested(x.__code__)]
    changed = _stored(codes)
    return {
        name: value
        for name, value in sorted(members.items())
        if name not in changed and (not name.startswith("__") or name in ("__init__", "__call__"))
    }


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _stored(codes: list[types.CodeType]) -> set[str]:
    return {name for code in codes for name in _stored_by(code)}


@functools.cache
def _stored_by(code: types.CodeType) -> set[str]:
    """The names that `code` assigns to, writes into by index, or appends to."""
    found: set[str] = set()
    loaded: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in _STORES:
            found.add(step.argval)
        elif step.opname == "STORE_SUBSCR" or step.argval in ("append", "extend", "add", "fill"):
            found.update(loaded[-1:])
        elif step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"):
            loaded.append(step.argval)
    return found
