"""Evaluation's figures and recordings, the reader of demonstrations, and runs that use them."""

import json
import shutil
import warnings
from dataclasses import dataclass, replace

import gymnasium
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import part_toys
import pytest
import run_toys
from part_toys import Line

import matinee
from matinee import MatineeError
from matinee.agents import PPO, RND, SAC, Part
from matinee.cli import eval as eval_command
from matinee.cli import train as train_command
from matinee.envs.lanes import Step
from matinee.networks import MLP
from matinee.storage.demonstrations import limit
from matinee.storage.demonstrations.reader import read_demonstrations
from matinee.storage.demonstrations.recording import write_recording
from matinee.storage.folder import read_config
from matinee.training.config import build_agent, describe_agent
from matinee.training.evaluation.tape import Tape
from matinee.utils import Category, EnvSpec, Image, Real

pytestmark = pytest.mark.usefixtures("unoptimized")
SPEC = EnvSpec(
    {"eye": Image((5, 5, 1)), "arm": (Real((2,)), Category(3))},
    {"gear": Category(2), "push": Real((), -1, 1)},
    masked=True,
)
LINE = "part_toys:Line-v0"


@hypothesis.given(
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3)
)
def test_a_folder_of_recordings_reads_back_in_order(tmp_path_factory, lengths):
    folder, parts = tmp_path_factory.mktemp("shown"), [part_toys.episodes(SPEC, x) for x in lengths]
    for number, part in enumerate(parts):
        write_recording(folder / str(number), SPEC, part)
    (folder / "0.meta").write_text("what Unity puts beside each file")
    found = read_demonstrations(folder, SPEC)
    assert found.lengths.tolist() == [length for own in lengths for length in own]
    np.testing.assert_equal(found, type(found).joined(parts))


def observing(**leaves):
    return replace(SPEC, observation=SPEC.observation | leaves)


@pytest.mark.parametrize(
    ("spec", "changes", "message"),
    [
        (observing(arm=(Real((3,)), Category(3))), {}, r"observation/arm/0 is Real\(shape=\(2,\)"),
        (observing(arm=(Real((2,)), Category(4))), {}, "observation/arm/1 is Category"),
        (observing(eye=Image((5, 5, 1), "float32")), {}, "observation/eye is Image"),
        (observing(ear=Real()), {}, "observation/ear is missing in them"),
        (replace(SPEC, action={"gear": Category(2)}), {}, "action/push is Real.* missing there"),
        (replace(SPEC, action=SPEC.action | {"push": Real((), 2, 3)}), {}, "action/push ranges"),
        (replace(SPEC, action_repeat=2), {}, "action_repeat of 1"),
        (SPEC, {"reward": np.full(10, np.nan)}, "reward is not finite"),
        (SPEC, {"lengths": np.array([3, 5, 9])}, r"has the shape \(10,"),
        (SPEC, {"action": {"gear": np.full(10, 2), "push": np.zeros(10)}}, "gear should be within"),
        (SPEC, {"reward": np.full(10, {})}, "allow_pickle=False"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused_by_leaf(tmp_path, spec, changes, message):
    write_recording(tmp_path / "a", SPEC, part_toys.episodes(SPEC)._replace(**changes))
    with pytest.raises(MatineeError, match=f"demonstrations at .*a\\. .*{message}"):
        read_demonstrations(tmp_path / "a", spec)


def test_an_action_beyond_its_recorded_bounds_is_read_as_it_was_taken(tmp_path):
    episodes = part_toys.episodes(SPEC, [3])
    episodes.action["push"][:] = -3, 0.5, 3
    write_recording(tmp_path / "a", SPEC, episodes)
    wider = replace(SPEC, action=SPEC.action | {"push": Real((), -2, 2)})
    assert read_demonstrations(tmp_path / "a", wider).action["push"].tolist() == [-1, 0.5, 1]


def test_recording_stops_as_soon_as_it_is_too_large_to_read(monkeypatch):
    monkeypatch.setattr(limit, "MOST_BYTES", 1000)
    tape, playing, number = Tape(1), np.ones(1, bool), np.zeros(1, np.float32)
    seen, step = (np.zeros((1, 600), np.uint8), playing), Step(*[number] * 10)
    tape.add(0, seen, number, step, playing, playing)
    with pytest.raises(MatineeError, match=r"Cannot record .* fewer episodes"):
        tape.add(0, seen, number, step, playing, playing)


def test_what_is_no_demonstration_or_too_large_is_refused(tmp_path, monkeypatch):
    write_recording(tmp_path / "whole", SPEC, part_toys.episodes(SPEC))
    (tmp_path / "half").write_bytes((tmp_path / "whole").read_bytes()[:999])
    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(limit, "MOST_BYTES", 100)
    messages = {"half": "neither", "empty": "holds no", "absent": "no such", "whole": "may take"}
    for name, message in messages.items():
        with pytest.raises(MatineeError, match=message):
            read_demonstrations(tmp_path / name, SPEC)


def test_a_dataset_that_minari_collected_is_read_by_name_or_folder(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector, steps = minari.DataCollector(gymnasium.make("CartPole-v1", 12)), []
    for seed, policy in enumerate([lambda _: 1, lambda time: time % 2]):  # it falls; time runs out
        observation, time, ended = collector.reset(seed=seed)[0], 0, False
        while not ended:
            successor, _, terminated, truncated, _ = collector.step(policy(time))
            steps.append((observation, policy(time), not terminated))
            observation, time, ended = successor, time + 1, terminated or truncated
    with warnings.catch_warnings(action="ignore"):
        collector.create_dataset("mine/pole-v0")
    spec = EnvSpec(Real((4,)), Category(2))
    for place in "minari:mine/pole-v0", tmp_path / "mine/pole-v0":
        found = read_demonstrations(place, spec)
        np.testing.assert_equal([*zip(*found[0:3:2], found.discount, strict=True)], steps)
        assert found.lengths.tolist() == [len(steps) - 12, 12] and not found.discount.all()
        np.testing.assert_array_equal(found.final_observation[1], observation)
    with pytest.raises(MatineeError, match="minari download"):
        read_demonstrations("minari:mine/other-v0", spec)
    path = tmp_path / "mine/pole-v0/data/metadata.json"
    path.write_text(path.read_text().replace('"action_space"', '"other"'))
    with pytest.raises(MatineeError, match="does not state its"):
        read_demonstrations("minari:mine/pole-v0", spec)


@pytest.mark.slow
def test_a_jax_evaluation_gives_figures_and_records_the_same_episodes(finished, tmp_path):
    policy, path = finished().policy, tmp_path / "shown"
    options = {"episodes": 3, "sums": ["success"], "deterministic": False}
    result = matinee.evaluate(policy, run_toys.Gauge, **options)
    assert result.figures()["eval/success"] == result.figures()["eval/success_sum"] == 1
    np.testing.assert_equal(
        vars(matinee.evaluate(policy, run_toys.Gauge, record=path, **options)), vars(result)
    )
    found = read_demonstrations(path, policy.spec)
    assert found.lengths.tolist() == [3] * 3 and found.discount.tolist() == [1, 1, 0] * 3
    pushes = found.action["push"].reshape(3, 3)  # which the next observation shows
    np.testing.assert_array_equal(found.observation["push"].reshape(3, 3)[:, 1:], pushes[:, :2])
    np.testing.assert_array_equal(found.final_observation["push"], pushes[:, 2])
    path.write_text("notes")
    with pytest.raises(MatineeError, match="is no recording"):
        matinee.evaluate(policy, run_toys.Gauge, record=path)
    assert path.read_text() == "notes"


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """A recording of 13 episodes of `Line`, by a policy that has not learned, and their result."""
    path, spec = tmp_path_factory.mktemp("line") / "shown", matinee.make_env(Line).spec
    model = jax.jit(lambda: PPO(hidden=(4,)).resolve(spec, 1).init_model(spec, jax.random.key(0)))()
    options = {"sums": ["cost"], "record": path, "deterministic": False}
    return path, spec, matinee.evaluate(matinee.agents.Policy(model), Line, 13, **options)


@pytest.mark.slow
def test_a_host_evaluation_gives_figures_and_records_its_episodes(shown):
    path, spec, result = shown
    found, scalars = read_demonstrations(path, spec), result.scalars
    assert scalars["cost"].tolist() == [4] * 13 and scalars["cost_sum"].tolist() == [10] * 13
    np.testing.assert_equal(scalars["left"], np.where(scalars["last"] < 0, 1, np.nan))
    assert result.figures()["eval/left"] == 1 and np.isnan(scalars["left"]).any()
    np.testing.assert_allclose(found.final_observation["achieved_goal"][:, 0], scalars["last"])
    starts, moves = found.observation["achieved_goal"][::4, 0], found.action.reshape(13, 4)
    np.testing.assert_allclose(starts + moves.sum(1), scalars["last"], atol=1e-5)
    assert found.discount.all()


@pytest.mark.slow
def test_parts_from_flags_train_resume_and_notice_other_demonstrations(shown, tmp_path, capsys):
    path, out = shutil.copy(shown[0], tmp_path), tmp_path / "run"
    flags = f"sac {LINE} --steps 64 --hidden 4 --rollout 8 --batch 8 --warmup 8 --capacity 64"
    flags += " --updates-per-step 0.1 --replay-on host --eval-episodes 2 --eval-sums cost --quiet"
    flags += f" --workers 1 --out {out} --parts hindsight rnd hidden=4,4 strength=2e-1 cloning"
    train_command.main([*flags.split(), f"demonstrations={path}"])
    hindsight, rnd, cloning = read_config(out)["parts"]
    assert (hindsight["horizon"], rnd["hidden"], rnd["strength"]) == (100, [4, 4], 0.2)
    assert (cloning["part"], cloning["replay_share"]) == ("cloning", 0.25)
    first, last = (rows := matinee.resume(out, 128, workers=0, quiet=True).metrics)[0], rows[-1]
    assert first["cloning/loss"] > 0 == last["cloning/weight"] and last["rnd/reward"] > 0
    assert (last["step"], last["eval_return"], last["eval/cost_sum"]) == (128, -4, 10)

    capsys.readouterr()
    eval_command.main([str(out), "--episodes", "2", "--json", "--record", path])
    assert json.loads(capsys.readouterr().out)["scalars"]["cost_sum"] == [10, 10]
    before = run_toys.contents(out)
    with pytest.raises(MatineeError, match="have changed since this run began"):
        matinee.resume(out, 256, workers=0)
    assert run_toys.contents(out) == before


@dataclass(frozen=True, kw_only=True)
class Own(Part):
    size: int = 1


def test_built_in_parts_are_data_beside_parts_that_are_code():
    data = SAC(parts=[RND(encoder=MLP((3,), parent=None)), "hindsight"])
    config = json.loads(json.dumps(describe_agent(data)))
    assert describe_agent(build_agent(config)) == config
    config = describe_agent(SAC(parts=[RND(gamma=0.5), Own(size=2)]))
    assert build_agent(config, SAC(parts=[Own()])).parts == (RND(gamma=0.5), Own(size=2))
    with pytest.raises(MatineeError, match="Give the agent again"):
        build_agent(config)
