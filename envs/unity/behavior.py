"""A behaviour's spec, and the translation of its records and actions. Games and demos share it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...utils.errors import MatineeError
from ...utils.specs import Category, EnvSpec, Real, branch_starts, stored_dtype, zeros
from .errors import BadMessage
from .schema import Proto
from .sensors import Sensor


def split_name(full_name: str) -> tuple[str, int]:
    """The behaviour and the team in a name such as "Striker?team=1"."""
    name, _, query = full_name.partition("?")
    try:
        return name, int(query.removeprefix("team=") or 0)
    except ValueError:
        raise BadMessage(f"The behaviour {full_name!r} is not named as NAME?team=N.") from None


class Actions:
    """A behaviour's action space, from its description."""

    def __init__(self, description: Proto) -> None:
        self.name = split_name(description.name)[0]
        new, old = description.actions, tuple(description.old_action_sizes)
        if new.continuous or new.num_branches:
            self.continuous, self.branches = new.continuous, tuple(new.branches)
        elif description.old_is_continuous:
            self.continuous, self.branches = sum(old[:1]), ()
        else:
            self.continuous, self.branches = 0, old
        if self.continuous < 0 or min(self.branches, default=1) < 1:
            raise BadMessage(
                f"The behaviour {self.name} has {self.continuous} continuous actions and the "
                f"branch sizes {list(self.branches)}. Mend its Behavior Parameters."
            )
        self.spec: dict[str, Real | Category] = {}
        if self.continuous:
            self.spec["continuous"] = Real((self.continuous,), -1, 1)
        if self.branches:
            self.spec["discrete"] = Category(self.branches)
        self._options = sum(self.branches)
        self._starts = branch_starts(self.branches)

    def mask(self, records: Sequence[Proto]) -> np.ndarray:
        """Bool [N, options]; true is allowed."""
        size = self._options
        if not size:
            return np.empty((len(records), 0), bool)
        # The list is empty until an agent first sets a mask, and stale on a terminal record.
        rows = [b"" if record.done else record.forbidden for record in records]
        data = b"".join([row if len(row) == size else bytes(size) for row in rows])
        return np.frombuffer(data, np.uint8).reshape(-1, size) == 0

    def check_mask(self, mask: np.ndarray) -> None:
        if self.branches and not (possible := np.logical_or.reduceat(mask, self._starts, 1)).all():
            raise BadMessage(
                f"An agent of {self.name} has an action_mask that forbids every option of branch "
                f"{np.argwhere(~possible)[0, 1]}. Leave one enabled in WriteDiscreteActionMask."
            )

    def idle(self, records: Sequence[Proto]) -> dict[str, np.ndarray]:
        """Zeros, and the first allowed option of each branch."""
        action, mask = zeros(self.spec, len(records)), self.mask(records)
        for branch, (start, size) in enumerate(zip(self._starts, self.branches, strict=True)):
            action["discrete"][:, branch] = mask[:, start : start + size].argmax(1)
        return action

    def encode(self, action: Any, count: int, single_vector: bool) -> list[dict[str, Any]]:
        """The fields of each of `count` agents' Action messages."""
        parts = {}
        for key, leaf in self.spec.items():
            value = action.get(key) if isinstance(action, Mapping) else None
            parts[key] = value = np.asarray(value, None if value is None else stored_dtype(leaf))
            if value.shape != (count, *leaf.shape):
                raise MatineeError(
                    f"{self.name} needs a dict of actions whose {key!r} has the shape "
                    f"{(count, *leaf.shape)}: a row for each of its latest decisions."
                )
        floats, choices = parts.get("continuous"), parts.get("discrete")
        if floats is not None and not np.isfinite(floats).all():
            raise MatineeError(f"The continuous actions for {self.name} hold NaN or infinity.")
        if not parts:
            return [{}] * count
        if single_vector:
            return [{"old_vector": row} for row in _rows(np.hstack(list(parts.values())))]
        if choices is None:
            return [{"continuous": row} for row in _rows(parts["continuous"])]
        pairs = zip(
            [b""] * count if floats is None else _rows(floats), choices.tolist(), strict=True
        )
        return [{"continuous": row, "discrete": indices} for row, indices in pairs]

    def decode(self, messages: Sequence[Proto]) -> dict[str, np.ndarray]:
        """The actions in a recording. An empty message gives zeros."""
        width = self.continuous + len(self.branches)
        values = np.zeros((len(messages), width))
        for index, message in enumerate(messages):
            data = (
                message.continuous if message.continuous or message.discrete else message.old_vector
            )
            row = [*np.frombuffer(data, "<f4", len(data) // 4), *message.discrete]
            if len(row) not in (0, width):
                raise BadMessage(f"Record {index} has {len(row)} action values, not {width}.")
            values[index, : len(row)] = row
        parts = {
            "continuous": values[:, : self.continuous],
            "discrete": values[:, self.continuous :],
        }
        return {key: parts[key].astype(stored_dtype(leaf)) for key, leaf in self.spec.items()}


class Behavior:
    """Made from a behaviour's description and its first record, which shows its sensors."""

    def __init__(self, actions: Actions, first: Proto, sensor: Callable[[Proto], Sensor]) -> None:
        self.name, self.actions = actions.name, actions
        self.sensor_names = tuple(observation.name for observation in first.observations)
        self._sensors: list[Sensor] = []
        try:
            for observation in first.observations:
                self._sensors.append(sensor(observation))
        except ValueError as error:
            raise self._bad_sensor(len(self._sensors), error) from error
        if not self._sensors or not actions.spec:
            raise BadMessage(
                f"The behaviour {self.name} has no {'actions' if self._sensors else 'sensors'}, so "
                "it cannot learn. Give it some, or set its Behavior Type to Heuristic Only."
            )
        self.spec = EnvSpec(
            observation=tuple(sensor.spec for sensor in self._sensors),
            action=actions.spec,
            masked=bool(actions.branches),
            goals=tuple(str(i) for i, sensor in enumerate(self._sensors) if sensor.is_goal),
        )

    def observations(self, records: Sequence[Proto]) -> tuple[np.ndarray, ...]:
        """An array for each sensor, with a row for each of at least one record."""
        rows = [record.observations for record in records]
        if wrong := set(map(len, rows)) - {len(self._sensors)}:
            raise BadMessage(
                f"One agent of {self.name} has {wrong.pop()} sensors and another has "
                f"{len(self._sensors)}. Agents that differ need different Behavior Names."
            )
        arrays: list[np.ndarray] = []
        try:
            for index, sensor in enumerate(self._sensors):
                arrays.append(sensor.decode([row[index] for row in rows]))
        except ValueError as error:
            raise self._bad_sensor(len(arrays), error) from error
        return tuple(arrays)

    def rewards(self, records: Sequence[Proto]) -> tuple[np.ndarray, np.ndarray]:
        """Each record's own reward, and its group's."""
        own, shared = [r.reward for r in records], [r.group_reward for r in records]
        for field, values in (("reward", own), ("group reward", shared)):
            if not math.isfinite(sum(values)):
                raise BadMessage(f"An agent of {self.name} sent NaN or infinity as its {field}.")
        return np.array(own, np.float32), np.array(shared, np.float32)

    def _bad_sensor(self, index: int, problem: ValueError) -> BadMessage:
        name = self.sensor_names[index] or "unnamed"
        return BadMessage(
            f"The sensor at observation/{index} ({name}) of {self.name} sent {problem}."
        )


def _rows(array: np.ndarray) -> list[bytes]:
    """Each row of [N, K] as packed floats."""
    data, size = array.astype("<f4", copy=False).tobytes(), 4 * array.shape[1]
    return [data[start : start + size] for start in range(0, len(data), size)]
