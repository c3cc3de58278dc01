"""A small fake Unity game, and the parts from which tests script their own.

As a build, `executable(folder)` gives a path to launch, with the flags below as game arguments.
As an editor, `in_thread(play, port, *flags)` runs it in this process.

Each agent of the behaviour "Echo" sees [target, one-hot cue of 3] and decides at every step, in
episodes of 5. A step pays up to 1: the mean of 1 - |action - target| for its continuous action and
of whether its discrete one is the cue. One wrong option is masked. So the best return is 5, and
random play earns about 2.3. Environment parameters come back as the statistics "Fake/NAME".
"""

import argparse
import contextlib
import io
import os
import struct
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from uuid import UUID

import grpc
import numpy as np
from PIL import Image

from matinee.envs.unity.schema import Message

PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
PACKAGES = {
    "1.0.0": "1.0.8",
    "1.1.0": "1.4.0",
    "1.2.0": "1.6.0",
    "1.3.0": "1.7.2",
    "1.4.0": "1.8.1",
    "1.5.0": "3.0.0-exp.1",
}
CAPABILITIES = {
    "base_protocol": 0,
    "concatenated_pngs": 1,
    "channel_mappings": 2,
    "hybrid_actions": 3,
    "variable_length_observations": 5,
    "agent_groups": 5,
}
EPISODE = 5


class Dismissed(Exception):
    """The trainer told the game to quit."""


class Link:
    """The game's end of a connection, on loopback."""

    def __init__(self, port, host="127.0.0.1"):
        self.channel = grpc.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)])
        self.call = self.channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")

    def exchange(self, status=200, **from_game):
        message = Message(header={"status": status}, from_game=from_game or None)
        reply = Message.FromString(self.call(message.SerializeToString()))
        if reply.header.status != 200:
            raise Dismissed
        return reply.to_game

    def greet(self, communicator="1.5.0", package=None):
        """The trainer's hello, and its first input."""
        minor = int(communicator.split(".")[1])
        hello = {
            "communicator_version": communicator,
            "package_version": package or PACKAGES[communicator],
            "capabilities": {name: minor >= since for name, since in CAPABILITIES.items()},
        }
        welcome = self.exchange(hello=hello).hello
        assert welcome.HasField("capabilities")
        first = self.exchange()
        assert first.HasField("input")
        return welcome, first.input

    def step(self, records, describe=(), side_channels=b""):
        """Send lists of records by behaviour, and return the trainer's input."""
        lists = {name: {"records": value} for name, value in records.items()}
        output = {"behaviors": lists, "side_channels": side_channels}
        reply = self.exchange(output=output, hello={"behaviors": describe} if describe else None)
        assert reply.HasField("input")
        return reply.input


def behavior(name, continuous=0, branches=(), old=False):
    if old:
        sizes = branches or [continuous]
        return {"name": name, "old_action_sizes": sizes, "old_is_continuous": not branches}
    spec = {"continuous": continuous, "num_branches": len(branches), "branches": branches}
    return {"name": name, "actions": spec}


def floats(values, **fields):
    values = np.asarray(values, "<f4")
    return {"shape": values.shape, "floats": {"data": values.tobytes()}, **fields}


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def frame(channel, payload):
    return channel.bytes_le + struct.pack("<i", len(payload)) + payload


def frames(data):
    while data:
        end = 20 + int.from_bytes(data[16:20], "little")
        yield UUID(bytes_le=data[:16]), data[20:end]
        data = data[end:]


def statistic(key, value, aggregation=0):
    payload = struct.pack("<i", len(key)) + key.encode() + struct.pack("<fi", value, aggregation)
    return frame(STATISTICS, payload)


def in_thread(function, *args):
    """Start a game. The future gives its result, or None if the trainer dismissed it first."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except Dismissed:
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def executable(folder):
    """Write a launcher for this game into `folder`, and return its path."""
    command = f'"{sys.executable}" "{Path(__file__).absolute()}"'
    if sys.platform == "win32":
        path, text = Path(folder) / "Fake.cmd", f"@{command} %*\n"
    else:
        path, text = Path(folder) / "Fake", f'#!/bin/sh\n{command} "$@"\n'
    path.write_text(text)
    path.chmod(0o755)
    return path


def _parse(flags):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int)
    parser.add_argument("-logFile")
    parser.add_argument("--communicator", default="1.5.0")
    parser.add_argument("--package")
    parser.add_argument("--actions", choices=["hybrid", "continuous", "discrete"], default="hybrid")
    parser.add_argument("--agents", type=int, default=8, help="in each team of each behaviour")
    parser.add_argument("--teams", type=int, default=1)
    parser.add_argument("--late-after", type=int, help='steps until the behaviour "Late" joins')
    parser.add_argument("--camera", action="store_true", help="add a 20 x 20 PNG of the cue")
    parser.add_argument("--never-connect", action="store_true")
    for event in ("crash", "quit", "hang"):  # crash only as a build: it ends the process
        parser.add_argument(f"--{event}-after", type=int, help="steps")
    return parser.parse_known_args(flags)[0]


class _Team:
    def __init__(self, name, first_id, options, rng):
        self.name, self.options, self.rng = name, options, rng
        self.ids = range(first_id, first_id + options.agents)
        self.old = options.communicator < "1.3"
        self.continuous = int(options.actions != "discrete")
        is_discrete = options.actions == "discrete" or (
            options.actions == "hybrid" and not self.old
        )
        self.branches = (3,) if is_discrete else ()
        self.age, self.reward = 0, np.zeros(options.agents)

    def records(self):
        self.target = self.rng.uniform(-0.8, 0.8, len(self.ids))
        self.cue = self.rng.integers(3, size=len(self.ids))
        records = []
        for id, target, cue, reward in zip(
            self.ids, self.target, self.cue, self.reward, strict=True
        ):
            sensors = [floats([target, *np.eye(3)[cue]])]
            if self.options.camera:
                pixels = np.full((20, 20, 3), 255 * np.eye(3)[cue], np.uint8)
                camera = {"shape": (20, 20, 3), "dimension_properties": (2, 2, 1)}
                sensors.insert(0, {**camera, "compressed": True, "pngs": png(pixels)})
            record = {"id": id, "observations": sensors}
            if self.age == EPISODE:
                records.append({**record, "reward": reward, "done": True})
            else:
                record["reward"] = reward
            forbidden = bytes(option == int(cue + 1) % 3 for option in range(sum(self.branches)))
            records.append({**record, "forbidden": forbidden})
        self.age %= EPISODE
        return records

    def act(self, reply):
        if reply.command == 1:
            self.age, self.reward = 0, 0 * self.reward
            return
        actions = reply.behaviors[self.name].actions
        if self.old:
            values = [np.frombuffer(action.old_vector, "<f4") for action in actions]
        else:
            values = [[*np.frombuffer(a.continuous, "<f4"), *a.discrete] for a in actions]
        values, parts = np.array(values), []
        assert values.shape == (len(self.ids), self.continuous + len(self.branches))
        if self.continuous:
            assert np.all(np.abs(values[:, 0]) <= 1)
            parts.append(1 - np.abs(values[:, 0] - self.target))
        if self.branches:
            assert np.all(np.isin(values[:, -1], range(3)) & (values[:, -1] != (self.cue + 1) % 3))
            parts.append(values[:, -1] == self.cue)
        self.age, self.reward = self.age + 1, np.mean(parts, axis=0)


def _echo_parameters(data):
    """A statistic for each parameter: its value, or a sampler's first argument."""
    for channel, payload in frames(data):
        if channel == PARAMETERS:
            size = int.from_bytes(payload[:4], "little")
            key, rest = payload[4 : 4 + size].decode(), payload[4 + size :]
            offset = 4 if rest[0] == 0 else 16 if rest[8] == 2 else 12
            yield statistic(f"Fake/{key}", struct.unpack_from("<f", rest, offset)[0])


def play(port, *flags):
    options = _parse(flags)
    if options.logFile:
        Path(options.logFile).write_text(" ".join(flags))
    if options.never_connect:
        time.sleep(300)
    link = Link(port)
    welcome, reply = link.greet(options.communicator, options.package)
    rng, teams, step = np.random.default_rng(welcome.seed), [], 0
    while True:
        if step == options.crash_after:
            os._exit(3)
        if step == options.quit_after:
            link.exchange(status=400)
        if step == options.hang_after:
            time.sleep(300)
        names = [f"Echo?team={team}" for team in range(options.teams if step == 0 else 0)]
        names += ["Late?team=0"] if step == options.late_after else []
        described = []
        for name in names:
            teams.append(team := _Team(name, len(teams) * options.agents, options, rng))
            described.append(behavior(name, team.continuous, team.branches, team.old))
        records = {team.name: team.records() for team in teams}
        reply = link.step(records, described, b"".join(_echo_parameters(reply.side_channels)))
        for team in teams:
            team.act(reply)
        step += 1


if __name__ == "__main__":
    with contextlib.suppress(Dismissed):
        play(_parse(sys.argv[1:]).mlagents_port, *sys.argv[1:])
