"""Telling two pieces of a user's code apart, such as two lambdas that make environments.

A fingerprint covers the code and the values that it was given or refers to. It leaves out what
differs between runs of one task: seeds, addresses, and the state that the code itself changes.
"""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ..utils.signatures import signature

_MOST_FACTS, _MOST_DEPTH, _MOST_SHOWN = 100_000, 24, 4
_MOST_ITEMS, _MOST_NUMBERS = 1000, 2**22  # of a longer list or array, evenly spread ones count
_PLAIN = type(None), bool, int, float, complex, str, bytes, range, enum.Enum, PurePath, np.generic
_INCIDENTAL = re.compile(
    r".*seed.*|render_mode|_np_random|_abc_impl|_id|_state|_parent_ref"
    r"|(out|output|log|save|run|exp|video)_?(dir|folder|path|name)|out"
)
# Their objects are handles and bookkeeping, and say nothing of a task.
_PLUMBING = [
    "multiprocessing",
    "threading",
    "_thread",
    "subprocess",
    "socket",
    "logging",
    "_io",
    "ctypes",
    "itertools",
]
_LIBRARIES = "gymnasium", "optax", "flax", "jax"
_GROWS = "append", "extend", "add", "fill"


def fingerprint(code: Any) -> str:
    """A readable name, and then a digest: "Corridor(length=5) 3f9a01c2"."""
    home = _top_module(_core(code))
    survey = _Walk(home, None)
    for _ in survey.facts(code):
        pass
    walk = _Walk(home, survey.names)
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
    if type(code) is tuple:
        return ", ".join(_name(part, []) for part in code)
    name = tasks[0] if len({*tasks}) == 1 else getattr(core, "__name__", type(core).__name__)
    keywords = code.keywords if isinstance(code, functools.partial) else {}
    shown = [
        f"{key}={value}"
        for key, value in sorted(keywords.items())
        if isinstance(value, int | float) and not _INCIDENTAL.fullmatch(key)
    ]
    return f"{name}({', '.join(shown[:_MOST_SHOWN])})" if shown else name


class _Flags(NamedTuple):
    """An object that the user's code was handed, such as a script's flags.

    Only the fields that this code names count, since the others may be the agent's.
    """

    value: Any


class _Walk:
    """The source of `home`, the user's own package, is read. A library's code counts by name.

    `named` is what a first walk found as `names`: all that the user's code mentions.
    """

    def __init__(self, home: str, named: set[str] | None) -> None:
        self.tasks: list[str] = []  # the Gymnasium ids that were met
        self.names: set[str] = set()
        self._home, self._named = home, named
        self._seen, self._left = dict[tuple[int, bool], Any](), _MOST_FACTS

    def facts(self, value: Any, depth: int = 0) -> Iterator[str]:
        is_flags = type(value) is _Flags
        value, self._left = value.value if is_flags else value, self._left - 1
        if issubclass(type(value), _PLAIN):
            if type(value) is str and value in gymnasium.registry:
                self.tasks.append(value)
            yield repr(value)
        elif depth < _MOST_DEPTH and self._left > 0 and (id(value), is_flags) not in self._seen:
            self._seen[id(value), is_flags] = value
            yield type(value).__name__
            parts: Mapping[Any, Any] = {}
            with contextlib.suppress(Exception):  # a user's object may refuse any question
                parts = self._parts(value, is_flags)
            for name, part in parts.items():
                if not _INCIDENTAL.fullmatch(str(name)):
                    yield str(name)
                    yield from self.facts(part, depth + 1)

    def _parts(self, value: Any, is_flags: bool) -> Mapping[Any, Any]:
        kind = type(value)
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, Mapping):
            plain = {key: x for key, x in value.items() if isinstance(key, (*_PLAIN, tuple))}
            plain = dict(_spread(sorted(plain.items(), key=lambda pair: str(pair[0]))))
            return self._named_among(plain) if is_flags else plain
        if isinstance(value, tuple | list):
            return {"length": len(value), **dict(enumerate(_spread(value)))}
        if isinstance(value, set | frozenset):
            return {"items": sorted(repr(x) for x in value if isinstance(x, _PLAIN))}
        if isinstance(value, functools.partial):
            return self._of_partial(value)
        if isinstance(value, types.MethodType):
            return {"function": value.__func__, "object": value.__self__}
        if isinstance(value, staticmethod | classmethod | property):
            return {"function": value.fget if isinstance(value, property) else value.__func__}
        if isinstance(value, types.ModuleType):
            names = (self._named or self.names) if self._is_own(value) else ()
            return {"name": value.__name__, **{k: x for k, x in vars(value).items() if k in names}}
        if isinstance(value, type):
            kinds = [base for base in reversed(value.__mro__) if self._is_own(base)]
            members = {name: x for base in kinds for name, x in vars(base).items()}
            return {"name": value.__name__, **_settings_among(members, value)}
        if _top_module(kind) in _PLUMBING:
            return {}
        if hasattr(kind, "__array__") and (array := np.asarray(value)).dtype != object:
            numbers = array.flat[:: max(array.size // _MOST_NUMBERS, 1)]
            return {"shape": array.shape, "digest": hashlib.sha256(numbers.tobytes()).digest()}
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        fields = {name: getattr(value, name, None) for name in slots}
        fields |= vars(value) if kind.__dictoffset__ else {}
        if isinstance(value, gymnasium.spaces.Space) or not fields:
            return {"class": kind, "text": re.sub("0x[0-9a-fA-F]+", "", repr(value))}
        own = _settings_among(fields, kind)
        name = fields.get("__name__")
        return {"class": kind, "name": name, **(self._named_among(own) if is_flags else own)}

    def _of_partial(self, call: functools.partial) -> dict[str, Any]:
        arguments: dict[Any, Any] = {**dict(enumerate(call.args)), **call.keywords}
        with contextlib.suppress(TypeError, ValueError):
            bound = signature(call.func).bind_partial(*call.args, **call.keywords)
            arguments = dict(bound.arguments)
        if self._is_own(call.func):
            arguments = {k: x if isinstance(x, dict) else _Flags(x) for k, x in arguments.items()}
        return {"function": call.func, **arguments}

    def _of_function(self, function: types.FunctionType) -> dict[str, Any]:
        codes, outer = list(_nested(function.__code__)), {}
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                outer[name] = cell.cell_contents
        given = signature(function, follow_wrapped=False).parameters.values()
        defaults = {x.name: x.default for x in given if x.default is not x.empty}
        if not self._is_own(function):
            return {"name": function.__name__, **defaults, **outer}
        names = [name for code in codes for name in code.co_names]
        constants = [x for code in codes for x in code.co_consts if x != function.__doc__]
        constants = [x for x in constants if not isinstance(x, types.CodeType)]
        self.names.update(names, (x for x in constants if isinstance(x, str)))
        outer |= {name: function.__globals__[name] for name in {*names} & {*function.__globals__}}
        parts = {"code": ([code.co_code for code in codes], names, constants), **defaults}
        uses = list(map(_uses, codes))
        for name, value in sorted(outer.items()):
            # A list that a method refers to is, as a rule, where something is recorded.
            is_record = isinstance(value, list) and codes[0].co_varnames[:1] == ("self",)
            if not (is_record or any(name in use.changed_variables for use in uses)):
                is_whole = isinstance(value, dict) and any(name in use.passed_on for use in uses)
                parts[name] = value if is_whole else _Flags(value)
        return parts

    def _named_among(self, fields: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """If the code names none of them, it takes them all."""
        return {name: x for name, x in fields.items() if name in (self._named or ())} or fields

    def _is_own(self, code: Any) -> bool:
        is_module = isinstance(code, types.ModuleType)
        module = code if is_module else sys.modules.get(getattr(code, "__module__", ""))
        name, path = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
        package = name.partition(".")[0]
        if package in _LIBRARIES or package in sys.stdlib_module_names - {"__main__"}:
            return False
        return package in (self._home, "__main__") or "-packages" not in (path or "-packages")


def _spread(items: Any) -> Any:
    return items[:: max(len(items) // _MOST_ITEMS, 1)]


def _settings_among(members: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The attributes that no method changes once the object has been made."""
    methods = [
        inspect.unwrap(member)
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.FunctionType) and "init" not in name
    ]
    codes = [code for x in methods if inspect.isfunction(x) for code in _nested(x.__code__)]
    changed = {name for code in codes for name in _uses(code).changed_attributes}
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


class _Uses(NamedTuple):
    """What some code assigns to, writes into by index or appends to, and what it uses whole."""

    changed_attributes: set[str]
    changed_variables: set[str]
    passed_on: set[str]


@functools.cache
def _uses(code: types.CodeType) -> _Uses:
    uses, steps = _Uses(set(), set(), set()), list(dis.get_instructions(code))
    loads: dict[Any, dis.Instruction] = {}  # the latest, by where its expression starts

    def start(step: dis.Instruction) -> Any:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    def change(step: dis.Instruction | None) -> None:
        if step:
            is_attribute = step.opname.endswith("ATTR")
            (uses.changed_attributes if is_attribute else uses.changed_variables).add(step.argval)

    for step, following in itertools.pairwise(steps):
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            change(step)
        elif step.opname in ("STORE_SUBSCR", "STORE_SLICE") or step.argval in _GROWS:
            change(loads.get(start(step)))
        elif step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"):
            loads[start(step)] = step
            if following.opname != "LOAD_CONST" or not isinstance(following.argval, str):
                uses.passed_on.add(step.argval)
    return uses
