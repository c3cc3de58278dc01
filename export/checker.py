"""The rules by which Unity loads a version 3 policy, and those that it assumes without looking."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..envs.unity.versions import Engine
from ..utils.errors import MatineeError, require
from ..utils.paths import Place
from ..utils.specs import EnvSpec
from .contract import VERSION, Contract, check_engine
from .graphs import stored_values
from .operators import operator_faults
from .runtime import runner

if TYPE_CHECKING:
    from onnx import ModelProto

_OPTIONAL_INPUTS = ("action_masks", "recurrent_in", "prev_action", "epsilon", "sequence_length")
_BATCH = 3


def unity_faults(
    model: Place | ModelProto,
    spec: EnvSpec,
    *,
    engine: Engine | None = None,
    deterministic: bool = False,
) -> list[str]:
    """Why a game whose behaviour is `spec` could not use `model`; empty if it could.

    `model` is a path or an `onnx.ModelProto`. With no `engine`, it must suit both. With
    `deterministic`, it must also serve an agent that has "Deterministic Inference" ticked.

    Example:
        path = to_onnx(policy, "Walker.onnx", unity=True)
        assert unity_faults(path, policy.spec, engine="sentis") == []
    """
    check_engine(engine)
    if isinstance(model, str | os.PathLike):
        model = _load(model)
    graph, contract = model.graph, Contract.of(spec)
    if any(tensor.external_data for tensor in graph.initializer):
        return ["Some weights lie outside the file."]
    stored = stored_values(graph)
    outputs: dict[str, Any] = {port.name: stored.get(port.name) for port in graph.output}
    if faults := list(_header_faults(outputs)):
        return faults
    memory = int(outputs["memory_size"].item())
    inputs = {port.name: port.type.tensor_type for port in graph.input if port.name not in stored}
    wanted = _wanted_outputs(contract, memory, set(outputs), deterministic)
    faults = [
        *_action_faults(outputs, contract),
        *(f"The output {name} is missing." for name in wanted if name not in outputs),
        *_input_faults(inputs, contract, memory),
    ]
    try:
        faults += operator_faults(model, engine)
        return faults or list(_running_faults(model, inputs, wanted))
    except MatineeError as error:
        return [*faults, str(error)]


def _load(path: Any) -> Any:
    onnx = require("onnx", "onnx")
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, require("google.protobuf.message", "onnx").DecodeError) as error:
        raise MatineeError(f"{path} cannot be read as an ONNX file: {error}") from error


def _constant_faults(outputs: dict[str, Any], name: str, rank: int = 1) -> Iterator[str]:
    if name not in outputs:
        yield f"The output {name} is missing."
    elif outputs[name] is None:
        yield f"The output {name} is computed, but Barracuda reads it from the stored weights."
    elif outputs[name].dtype != np.float32:
        yield f"The output {name} is {outputs[name].dtype}, but Sentis takes only float32."
    elif outputs[name].ndim != rank or len(outputs[name]) != 1:
        wanted = "[1]" if rank == 1 else "[1, K]"
        yield f"The output {name} has the shape {outputs[name].shape}, not {wanted}."


def _header_faults(outputs: dict[str, Any]) -> Iterator[str]:
    faults = [
        *_constant_faults(outputs, "version_number"),
        *_constant_faults(outputs, "memory_size"),
    ]
    yield from faults
    if not faults and (version := outputs["version_number"].item()) != VERSION:
        yield f"The version_number is {version:g}, not {VERSION}."
    if not faults and not outputs["memory_size"].item() >= 0:
        yield "The memory_size is negative."


def _action_faults(outputs: dict[str, Any], contract: Contract) -> Iterator[str]:
    continuous = [contract.continuous] if contract.continuous else []
    for kind, sizes, rank in (("continuous", continuous, 1), ("discrete", contract.branches, 2)):
        name = f"{kind}_action_output_shape"
        if not sizes:
            if any(output.endswith(f"{kind}_actions") for output in outputs):
                yield f"The model has {kind} actions, but the behaviour has none."
        elif faults := list(_constant_faults(outputs, name, rank)):
            yield from faults
        elif (found := outputs[name].ravel().tolist()) != list(sizes):
            yield f"The output {name} is {found}, but the behaviour has {list(sizes)}."


def _wanted_outputs(
    contract: Contract, memory: int, present: set[str], deterministic: bool
) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The type and the shape, less the batch, of each output that Unity would fetch."""
    actions: dict[str, tuple[str, tuple[int, ...]]] = {
        "continuous_actions": ("float32", (contract.continuous,)),
        "discrete_actions": ("int64", (len(contract.branches),)),
    }
    wanted = {name: port for name, port in actions.items() if port[1] != (0,)}
    twins = {f"deterministic_{name}": port for name, port in wanted.items()}
    wanted |= {name: port for name, port in twins.items() if deterministic or name in present}
    return wanted | ({"recurrent_out": ("float32", (1, memory))} if memory else {})


def _shape(port: Any) -> tuple[int | None, ...]:
    return tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in port.shape.dim)


def _input_faults(inputs: dict[str, Any], contract: Contract, memory: int) -> Iterator[str]:
    wanted = {f"obs_{index}": shape for index, shape in enumerate(contract.sensors)}
    if contract.branches:
        wanted["action_masks"] = (sum(contract.branches),)
    if memory:
        wanted["recurrent_in"] = (1, memory)
    if "prev_action" in inputs:
        wanted["prev_action"] = (len(contract.branches),)
    for name in inputs:
        if name not in wanted and name not in _OPTIONAL_INPUTS:
            yield f"Unity has nothing to feed to the input {name}."
    for name, shape in wanted.items():
        if name not in inputs:
            yield f"The input {name} is missing."
        elif (found := _shape(inputs[name])) != (None, *shape):
            yield f"The input {name} has the shape {found}, not {(None, *shape)} (None: batch)."
        elif (
            name != "prev_action"
            and inputs[name].elem_type != require("onnx", "onnx").TensorProto.FLOAT
        ):
            yield f"The input {name} is not float32."


def _running_faults(model: Any, inputs: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    run, random = runner(model), np.random.default_rng(0)
    dtype = require("onnx", "onnx").helper.tensor_dtype_to_np_dtype
    feed = {
        name: random.random([n or _BATCH for n in _shape(port)]).astype(dtype(port.elem_type))
        for name, port in inputs.items()
    }
    if "action_masks" in feed:
        feed["action_masks"][:] = 1
    run({name: np.zeros_like(x[:1]) for name, x in feed.items()})  # as Sentis does at load
    together, alone = run(feed), run({name: x[-1:] for name, x in feed.items()})
    for name, (kind, shape) in wanted.items():
        x, is_random = together[name], name in ("continuous_actions", "discrete_actions")
        if (x.dtype, x.shape, alone[name].shape) != (kind, (_BATCH, *shape), (1, *shape)):
            yield f"The output {name} is {x.dtype}{list(x.shape)}, not {kind}{[_BATCH, *shape]}."
        elif not is_random and not np.allclose(x[-1:], alone[name], 1e-3, 1e-3):
            yield f"The output {name} of one agent depends on the others in its batch."
