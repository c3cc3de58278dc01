"""Where a run's work goes: one device, lanes over devices, or seeds over devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..utils.specs import Tree
from ..utils.trees import is_key

# How an argument or result of one seed's function is shared between that seed's devices.
WHOLE, LANES, BLOCK = P(), P("devices"), P(None, "devices")
COMMON = None  # whole, and the same for all seeds

# Seeds keep every core busy, so an order of work that suits further threads gains nothing.
_FOR_BUSY_CORES = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_FOR_CPUS = {
    "xla_cpu_prefer_vector_width": 512,  # XLA stops at 256 bits unless told
    "xla_cpu_copy_insertion_use_region_analysis": True,  # or every update copies the weights
}
_FOR_ONE_CALL = {"xla_backend_optimization_level": 1}  # compiles in half the time


class Placement:
    """Turns a function for one seed on one device into the function for the whole run.

    With `seeds`, every array but the common ones has the seeds as a further, first axis.
    """

    def __init__(self, devices: Sequence[Any], seeds: int | None = None) -> None:
        self.devices, self.seeds = list(devices), seeds
        self.on_cpu = self.devices[0].platform == "cpu"
        self.axis = "devices" if len(devices) > 1 and not seeds else None
        self.batch_axis = "seeds" if seeds else None
        self._mesh = Mesh(np.array(self.devices), "devices")

    def run(self, function: Callable, inputs: tuple, outputs: Any, **options: Any) -> Any:
        """`function` compiled, with each device working on its own lanes or seeds."""
        function = _strongly_typed(function)
        if self.seeds:
            axes = tuple(None if part is COMMON else 0 for part in inputs)
            function = jax.vmap(function, axes, axis_name=self.batch_axis)
        if self.on_cpu:
            options["compiler_options"] = _FOR_CPUS | (_FOR_BUSY_CORES if self.seeds else {})
        if len(self.devices) > 1:
            specs = {"in_specs": self._specs(inputs), "out_specs": self._specs(outputs)}
            function = jax.shard_map(function, mesh=self._mesh, check_vma=False, **specs)
            # Otherwise arrays of width 0 come back replicated, and the next call compiles again.
            options["out_shardings"] = self._shardings(outputs)
        return jax.jit(function, **options)

    def create(self, function: Callable, outputs: Any) -> Callable:
        """`function` compiled; it makes all of one seed's lanes, and they are shared out after."""
        function = _strongly_typed(function)

        def each(*arguments: Tree) -> Tree:  # one seed at a time compiles sooner than `vmap`
            return jax.lax.map(lambda own: function(*own), arguments)

        if self.seeds:
            whole = jax.shard_map(
                each, mesh=self._mesh, in_specs=LANES, out_specs=LANES, check_vma=False
            )
        return jax.jit(
            whole if self.seeds else function,
            out_shardings=self._shardings(outputs),
            compiler_options=_FOR_ONE_CALL if self.on_cpu else None,
        )

    def put(self, values: Tree, parts: Any, local: bool = False) -> Tree:
        """Host arrays onto the devices. They are whole, or with `local` this machine's lanes.

        A CPU may use their memory until the result is donated, so leave them unchanged.
        """

        def put_one(sharding: NamedSharding, x: Any) -> jax.Array:
            if local:
                return jax.make_array_from_process_local_data(sharding, x)
            return jax.make_array_from_callback(x.shape, sharding, lambda i: np.asarray(x)[i])

        def put_part(sharding: NamedSharding, part: Tree) -> Tree:
            return _map_numbers(functools.partial(put_one, sharding), part)

        return jax.tree.map(put_part, self._shardings(parts), values)

    def stack(self, members: Sequence[Tree]) -> Tree:
        """Each seed's host arrays, as one tree."""
        return _map_numbers(lambda *xs: np.stack(xs), *members) if self.seeds else members[0]

    def member(self, values: Tree, index: int) -> Tree:
        """One seed's part."""
        return _map_numbers(lambda x: _row(x, index), values) if self.seeds else values

    def _specs(self, parts: Any) -> Any:
        def spec(part: P | None) -> P:
            return WHOLE if part is COMMON else LANES if self.seeds else part

        return jax.tree.map(spec, parts, is_leaf=lambda part: part is COMMON or isinstance(part, P))

    def _shardings(self, parts: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), self._specs(parts))


def _strongly_typed(function: Callable) -> Callable:
    """Results are the next call's arguments, where a Python number's weak type compiles anew."""

    @functools.wraps(function)
    def wrapped(*arguments: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), function(*arguments))

    return wrapped


def _map_numbers(function: Callable, *trees: Tree) -> Tree:
    """`jax.tree.map` for a function that needs plain numbers, though a state may hold keys."""

    def apply(*arrays: Any) -> Any:
        if is_key(arrays[0]):
            return jax.random.wrap_key_data(function(*map(jax.random.key_data, arrays)))
        return function(*arrays)

    return jax.tree.map(apply, *trees)


def _row(x: Any, index: int) -> np.ndarray:
    if isinstance(x, jax.Array) and x.size:  # from the one shard that holds it
        per_shard = len(x) // len(x.addressable_shards)
        starts = {shard.index[0].start or 0: shard.data for shard in x.addressable_shards}
        x, index = starts[index - index % per_shard], index % per_shard
    return np.array(np.asarray(x)[index])


def agree(*values: float) -> list[float]:
    """The largest of each value over all machines, so that all of them decide alike."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()
