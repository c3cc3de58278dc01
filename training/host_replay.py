"""Replay in the host's memory, for when the accelerator has no room for it."""

from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import PartitionSpec

from ..agents.sac.agent import SAC
from ..utils.block import Block
from ..utils.errors import MatineeError
from ..utils.trees import count_bytes, take
from .keys import LEARN, key_for
from .memory import free_bytes
from .placement import BLOCK, COMMON, WHOLE

if TYPE_CHECKING:
    from .engine import Carry, Engine, Learned, Member

# The rest of a device's memory is left for the update and for the environments.
_MOST_OF_DEVICE = 0.7
_BATCHES = PartitionSpec(None, *BLOCK)


class HostReplay:
    """Inserts and samples on the CPU, and sends each phase's batches to the devices at once."""

    @classmethod
    def if_needed(cls, engine: "Engine") -> "HostReplay | None":
        choice, devices = engine.settings.replay_on, engine.placement.devices
        if engine.shapes.replay is None or choice == "device":
            return None
        # Here `learn` is taken apart, so one of the user's own would never be called.
        can = type(engine.agent).learn is SAC.learn and not engine.placement.seeds
        can = can and jax.process_count() == 1
        if choice == "host" and not can:
            raise MatineeError("replay_on=host is for SAC's own learn, one seed and one machine.")
        room = _MOST_OF_DEVICE * len(devices) * free_bytes(jax.local_devices()[0])
        is_too_big = not engine.placement.on_cpu and count_bytes(engine.shapes.replay) > room
        return cls(engine) if choice == "host" or (can and is_too_big) else None

    def __init__(self, engine: "Engine") -> None:
        assert isinstance(engine.agent, SAC)
        self._engine, self._agent = engine, engine.agent
        self.device = jax.local_devices(backend="cpu")[-1]
        self._draw = jax.jit(self._insert_and_sample, donate_argnums=0)
        parts = WHOLE, WHOLE, BLOCK, _BATCHES, COMMON, COMMON
        self._update = engine.placement.run(self._learn, parts, WHOLE)

    def create(self) -> Any:
        member = jax.device_put(self._engine.members[0], self.device)
        return jax.jit(lambda member: self._engine.create(member).replay)(member)

    def learn(
        self, carry: "Carry", member: "Member", block: Block, iteration: Any, progress: Any
    ) -> tuple["Carry", "Learned"]:
        on_host = jax.device_get((block, member.seed))
        replay, batches = self._draw(carry.replay, *on_host, iteration)
        batches = jax.device_get(batches)
        state, learned = self._update(carry.state, member, block, batches, iteration, progress)
        return carry._replace(state=state, replay=replay), learned

    def _insert_and_sample(self, replay: Any, block: Block, seed: Any, iteration: Any) -> tuple:
        replay = replay.insert(block)
        return replay, self._agent.sample_ahead(replay, key_for(seed, LEARN, iteration), block)

    def _learn(
        self, state: Any, member: "Member", block: Block, batches: Block, *clock: Any
    ) -> tuple:
        key, axis = key_for(member.seed, LEARN, clock[0]), self._engine.placement.axis
        after, metrics = self._agent.learn_from(
            state, block, lambda index, _: take(batches, index), key, clock[1], axis
        )
        return after, self._engine.summarize(metrics, state.replace(replay=()), after)
