"""The protocol, against scripted games that run in a thread, as the editor would."""

import socket
import struct
import threading
from uuid import UUID

import numpy as np
import psutil
import pytest
import unity_fake as fake
from unity_play import echo_expert, make, returns

from matinee.envs import unity
from matinee.envs.settings import EnvSettings
from matinee.utils import Category, Entities, Image, MatineeError, Real

A = fake.behavior("A?team=0", 1)
ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
OWN = UUID("00112233-4455-6677-8899-aabbccddeeff")


def record(id=0, *sensors, **fields):
    return {"id": id, "observations": sensors or [fake.floats([id])], **fields}


def script(env, *messages, describe=(A,), side_channels=b"", **versions):
    """Play a game that sends these records. The list fills with the trainer's replies."""
    replies = []

    def game():
        link = fake.Link(env.ports[0])
        replies.extend(link.greet(**versions))
        for index, message in enumerate(messages):
            lists = message if isinstance(message, dict) else {describe[0]["name"]: message}
            replies.append(link.step(lists, () if index else describe, side_channels))

    fake.in_thread(game)
    return replies


def act(*values):
    return {"A": {"continuous": np.reshape(values, (-1, 1))}}


def sent(reply, name="A?team=0"):
    return [struct.unpack("<f", action.continuous)[0] for action in reply.behaviors[name].actions]


@pytest.fixture
def env():
    with make() as env:
        yield env


@pytest.mark.parametrize("actions", ["hybrid", "discrete"])
@pytest.mark.parametrize("communicator", fake.PACKAGES)
def test_every_communicator_version_reaches_the_best_return(env, communicator, actions):
    flags = "--communicator", communicator, "--actions", actions, "--camera", "--teams", "2"
    game = fake.in_thread(fake.play, env.ports[0], *flags)
    assert returns(env, echo_expert, 11)["Echo"] == pytest.approx([5] * 32)
    assert ".".join(map(str, env.versions.communicator)) == communicator
    env.close()
    assert game.result(10) is None  # it was told to quit, and saw no error


def test_handshake():
    with make(num_areas=3) as env:
        replies = script(env, [record()], communicator="1.6.0", package="4.0.1-pre.2")
        env.reset(2**31 + 7)
    hello, first = replies[:2]
    assert (hello.seed, hello.communicator_version, hello.num_areas) == (7, "1.5.0", 3)
    assert hello.capabilities.SerializeToString() == bytes.fromhex("080110011801200130013801")
    assert first.command == 1 and env.versions == ((1, 6, 0), (4, 0, 1))


@pytest.mark.parametrize("communicator", ["0.15.0", "2.0.0"])
def test_other_major_versions_are_refused(env, communicator):
    script(env, communicator=communicator, package="9.0.0")
    with pytest.raises(unity.GameFailed, match=f"'{communicator}'.*1.0.0 to 1.5.0"):
        env.reset()


def test_agents_are_followed_by_id_and_not_by_row(env):
    replies = script(
        env,
        [record(0), record(1)],
        [record(1, reward=1), record(0, reward=2)],
        [record(1, done=True, reward=3), record(7, done=True)],
        [record(0, done=True, interrupted=True, reward=4), record(0), record(2, group=1)],
        [],
        [],
    )
    zero, one = env.reset()["A"].decisions.agent
    swapped = env.step(act(0.25, 0.5))["A"].decisions
    assert swapped.agent.tolist() == [one, zero] and swapped.reward.tolist() == [1, 2]
    assert swapped.observation[0].tolist() == [[1], [0]] and not swapped.first.any()

    _, ended, none = env.step(act(0.75, 1))["A"]
    assert ended.agent.tolist() == [one] and ended.interrupted.tolist() == [False]
    assert none.observation[0].shape == (0, 1)

    _, ended, fresh = env.step({})["A"]
    assert (ended.agent.item(), ended.reward.item(), ended.interrupted.item()) == (zero, 4, True)
    assert fresh.agent[0] == zero and fresh.first.all() and (fresh.group != 0).tolist() == [0, 1]
    assert env.step(act(-1, 1)) == env.step({}) == {}
    assert [sent(reply) for reply in replies[2:]] == [[0.25, 0.5], [0.75, 1], [], [-1, 1], []]


def test_teams_share_a_batch_and_get_their_own_actions(env):
    message = {"A?team=1": [record(0), record(1)], "A?team=0": [record(0)], "Unborn?team=0": []}
    replies = script(env, message, [], describe=[A, fake.behavior("A?team=1", 1)])
    decisions = env.reset()["A"].decisions
    assert decisions.team.tolist() == [0, 1, 1] and len(set(decisions.agent)) == 3
    env.step(act(0, 0.5, 1))
    assert (sent(replies[2]), sent(replies[2], "A?team=1")) == ([0], [0.5, 1])


def test_a_behaviour_may_appear_late(env):
    fake.in_thread(fake.play, env.ports[0], "--late-after", "3")
    assert returns(env, echo_expert, 9)["Late"] == pytest.approx([5] * 8)
    assert list(env.specs) == ["Echo", "Late"]


def test_behaviours_outside_the_filter_get_legal_idle_actions():
    with make(behaviors=["Late"]) as env:
        fake.in_thread(fake.play, env.ports[0], "--late-after", "3")
        assert returns(env, echo_expert, 6) == {"Late": pytest.approx([5] * 8)}
    with make(behaviors=["Eco"], timeout=1) as env:
        fake.in_thread(fake.play, env.ports[0])
        with pytest.raises(unity.GameFailed, match=r"No agent of Eco .*\['Echo'\]"):
            env.reset()


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_reset_reports_the_trajectories_that_it_cuts(env, in_flight):
    fake.in_thread(fake.play, env.ports[0])
    before = env.reset()["Echo"].decisions
    if in_flight:
        env.send({"Echo": echo_expert(None, None, before)})
    lost, _, after = env.reset()["Echo"]
    assert lost.tolist() == before.agent.tolist() == after.agent.tolist() and after.first.all()


def test_specs_and_masks():
    sensors = [
        fake.floats([1, 2], type=1, name="Goal"),
        fake.floats(np.ones((3, 2)), dimension_properties=(4, 1)),
        fake.floats(np.ones((3, 2))),
        fake.floats([]),
        {"shape": (3, 1, 2), "compressed": True, "pngs": fake.png(np.ones((1, 2, 3), np.uint8))},
    ]
    declared = EnvSettings(env_args={"port": 0}, privileged=("2",))
    with unity.make(None, 1, declared) as env:
        records = [record(0, *sensors, forbidden=b"\0\1\0\1\0"), record(1, *sensors)]
        ending = record(0, *sensors, forbidden=b"\1" * 5, done=True, group_reward=2)
        script(env, records, [ending], describe=[fake.behavior("A", 2, [3, 2])])
        decisions = env.reset()["A"].decisions
        action = {"continuous": np.zeros((2, 2)), "discrete": [[0, 1], [0, 0]]}
        terminals = env.step({"A": action})["A"].terminals
    spec = env.specs["A"]
    leaves = Real(2), Entities((3, 2), padding=0.01), Real((3, 2)), Real(0), Image((1, 2, 3))
    assert spec.observation == leaves and (spec.goals, spec.privileged) == (("0",), ("2",))
    assert spec.action == {"continuous": Real(2, -1, 1), "discrete": Category([3, 2])}
    assert spec.mask_size == 5 and env.sensor_names("A")[0] == "Goal"
    assert decisions.mask.tolist() == [[1, 0, 1, 0, 1], [1] * 5]
    assert [x.dtype for x in decisions.observation] == [np.float32] * 4 + [np.uint8]
    assert terminals.mask.all() and terminals.group_reward.tolist() == [2]


@pytest.mark.parametrize(
    ("package", "properties", "declared", "order", "override"),
    [
        ("1.0.8", (), "hwc", "hwc", None),
        ("2.3.0-exp.3", (2, 2, 1), "hwc", "hwc", None),
        ("3.0.0-exp.1", (1, 2, 2), "chw", "hwc", None),
        ("3.0.0", (0, 0, 0), "chw", "hwc", None),
        ("4.0.0", (1, 2, 2), "chw", "hwc", None),
        ("4.0.1", (1, 2, 2), "chw", "chw", None),
        ("4.0.1", (2, 2, 1), "hwc", "hwc", None),
        ("4.0.0", (1, 2, 2), "chw", "chw", "channels_first"),
        ("4.1.0", (1, 2, 2), "chw", "hwc", "channels_last"),
    ],
)
def test_float_images_come_out_channel_last(package, properties, declared, order, override):
    image = np.arange(24).reshape(3, 4, 2)
    forms = {"hwc": image, "chw": image.transpose(2, 0, 1)}
    sensor = fake.floats(forms[order], shape=forms[declared].shape, dimension_properties=properties)
    with make(float_image_order=override) as env:
        script(env, [record(0, sensor)], package=package)
        assert np.array_equal(env.reset()["A"].decisions.observation[0], [image])
    assert env.specs["A"].observation == (Image((3, 4, 2), "float32"),)


def test_engine_settings_and_parameters_reach_the_game():
    parameters = {
        "c": 2,
        "u": {"low": 1, "high": 2, "seed": 5},
        "g": unity.Gaussian(mean=1, std=2, seed=6),
        "m": unity.MultiRange(intervals=[[0, 1], [2, 4]], seed=7),
    }
    with make(width=640, time_scale=3, parameters=parameters) as env:
        replies = script(env, [record()], [])
        env.reset()
        env.set_parameters({"c": 3})
        env.step(act(0))
    pack = struct.pack
    assert list(fake.frames(replies[1].side_channels)) == [
        (ENGINE, pack("<3i", 0, 640, 84)),
        (ENGINE, pack("<2i", 1, 5)),
        (ENGINE, pack("<if", 2, 3)),
        (ENGINE, pack("<2i", 3, -1)),
        (ENGINE, pack("<2i", 4, 60)),
        (fake.PARAMETERS, pack("<icif", 1, b"c", 0, 2)),
        (fake.PARAMETERS, pack("<ic3i2f", 1, b"u", 1, 5, 0, 1, 2)),
        (fake.PARAMETERS, pack("<ic3i2f", 1, b"g", 1, 6, 1, 1, 2)),
        (fake.PARAMETERS, pack("<ic4i4f", 1, b"m", 1, 7, 2, 4, 0, 1, 2, 4)),
    ]
    assert replies[2].side_channels == fake.frame(fake.PARAMETERS, pack("<icif", 1, b"c", 0, 3))


def test_statistics_and_a_users_own_channel(caplog):
    class Greeter(unity.SideChannel):
        def greeting(self):
            return [b"hello"]

    heard = []
    channel = Greeter(OWN, heard.append)
    data = fake.statistic("Hits", 2, 2) + fake.frame(OWN, b"ping") + fake.frame(UUID(int=1), b"?")
    with make(side_channels=[channel]) as env:
        replies = script(env, [record()], [], side_channels=data)
        channel.send(b"early")
        env.reset()
        channel.send(channel.pack("hi", True, 2, 0.5, [1.0]))
        env.step(act(0))
    assert env.drain_statistics() == {"Hits": ("sum", [2, 2])} and not env.drain_statistics()
    assert heard == [b"ping"] * 2 and caplog.text.count("unknown side channel") == 1
    assert list(fake.frames(replies[1].side_channels))[-2:] == [(OWN, b"hello"), (OWN, b"early")]
    payload = struct.pack("<i2s?ifif", 2, b"hi", True, 2, 0.5, 1, 1)
    assert replies[2].side_channels == fake.frame(OWN, payload)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: unity.SideChannel("mine"),
        lambda: unity.SideChannel.pack(2**31),
        lambda: make(parameters={"mass": 1e39}),
    ],
)
def test_what_a_side_channel_cannot_hold_is_refused(mistake):
    with pytest.raises(MatineeError, match="side channel"):
        mistake()


def test_the_user_is_asked_to_press_play_at_any_log_level(capsys):
    with make() as env:
        assert f"port {env.ports[0]}. Press Play" in capsys.readouterr().err


BIG_PNG = {"shape": (3, 4, 4), "compressed": True, "pngs": fake.png(np.zeros((9, 9, 3), np.uint8))}


@pytest.mark.parametrize(
    ("records", "options", "words"),
    [
        ([record(0, fake.floats([np.nan], name="Eye"))], {}, r"observation/0 \(Eye\) of A .*NaN"),
        ([record(reward=np.inf)], {}, "of A .*infinity as its reward"),
        ([record(group_reward=np.nan)], {}, "of A .*as its group reward"),
        ([record(0, BIG_PNG)], {}, "PNG of height 9 and width 9, but declares height 4"),
        ([record(), record(1, fake.floats([1, 2]))], {}, "2 numbers, but declares 1"),
        ([record(), record(1, *[fake.floats([1])] * 2)], {}, "has 2 sensors and another has 1"),
        ([record(forbidden=b"\0\1\1")], {"describe": [fake.behavior("A", 0, [1, 2])]}, "branch 1"),
        ([record()], {"describe": [fake.behavior("A")]}, "no actions"),
        ([{"id": 1}], {}, "no sensors"),
        ({"B": [record()]}, {}, "never described"),
        (
            {"A?team=0": [record()], "A?team=1": [record()]},
            {"describe": [A, fake.behavior("A?team=1", 2)]},
            "differ in their sensors or actions",
        ),
        ([record()], {"side_channels": fake.frame(OWN, b"abc")[:-1]}, "cut short"),
        ([record()], {"side_channels": fake.frame(fake.STATISTICS, b"abc")}, "statistic"),
    ],
)
def test_bad_content_is_named(env, records, options, words):
    script(env, records, **options)
    with pytest.raises(unity.BadMessage, match=words):
        env.reset()


@pytest.mark.parametrize("data", [b"\xff\xff\xff", b""])
def test_a_malformed_message(env, data):
    fake.in_thread(fake.Link(env.ports[0]).call, data)
    with pytest.raises(unity.BadMessage, match="malformed"):
        env.reset()


def test_messages_may_exceed_grpcs_usual_limit_but_not_ours(env):
    records = [record(0, fake.floats(np.ones(3 << 20)))]
    script(env, records)
    assert env.reset()["A"].decisions.observation[0].sum() == 3 << 20
    with make(max_message_mib=1, timeout=1) as small:
        script(small, records)
        with pytest.raises(unity.GameFailed, match="above the limit of 1 MiB"):
            small.reset()


def test_wrong_use_is_refused_and_loses_nothing(env):
    replies = script(env, [record()], [])
    with pytest.raises(MatineeError, match="must follow"):
        env.step({})
    env.reset()
    with pytest.raises(MatineeError, match="must follow"):
        env.receive()
    for actions, words in ({}, r"\(1, 1\)"), (act(0, 0), r"\(1, 1\)"), (act(np.nan), "NaN"):
        with pytest.raises(MatineeError, match=words):
            env.send(actions)
    env.step(act(1))
    assert sent(replies[2]) == [1]
    env.close()
    with pytest.raises(MatineeError, match="closed"):
        env.reset()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"num_envs": 2}, "editor runs one game"),
        ({"path": "no/such/game"}, "no Unity build"),
        ({"time_out": 1}, "Did you mean 'timeout'"),
        ({"port": 70000}, "port"),
        ({"parameters": {"é": 1}}, "ASCII"),
        ({"parameters": {"x": {"low": 2, "high": 1}}}, "from 2.0 down to 1.0"),
    ],
)
def test_bad_settings(arguments, words):
    with pytest.raises(MatineeError, match=words):
        make(**arguments)


def test_stop_in_the_editor(env):
    game = fake.in_thread(fake.play, env.ports[0], "--quit-after", "2")
    with pytest.raises(unity.GameQuit, match="left play mode"):
        returns(env, echo_expert, 9)
    assert game.result(10) is None


def test_an_editor_that_never_connects():
    with make(timeout=0.1) as env, pytest.raises(unity.GameFailed, match="Press Play"):
        env.reset()


def test_a_wait_can_be_interrupted_and_taken_up_again(env):
    stop = threading.Event()
    env.should_stop = stop.is_set
    stop.set()
    with pytest.raises(unity.WaitInterrupted):
        env.reset()
    stop.clear()
    script(env, [record()])
    assert len(env.receive()["A"].decisions.agent) == 1


def test_a_busy_port_is_refused_until_it_is_freed(env):
    (port,) = env.ports
    with pytest.raises(MatineeError, match=f"port {port}.*another trainer"):
        make(port=port)
    env.close()
    make(port=port).close()
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(MatineeError, match="port"):
        make(port=other.getsockname()[1])


def test_the_server_listens_on_loopback_only(env):
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    hosts = {host.removeprefix("::ffff:") for host, port in listening if port in env.ports}
    assert {"127.0.0.1"} <= hosts <= {"127.0.0.1", "::1"}
