"""Policies and first weights out of run folders."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from run_toys import AGENTS, ODD_KEY, Gauge, actions, resume, train, weights

import matinee
from matinee import MatineeError
from matinee.agents import PPO, SAC
from matinee.storage.checkpoints import Checkpoints, read_part
from matinee.training.evaluation.fit import check_fit
from matinee.training.initial_weights import with_network_of
from matinee.utils import Category, EnvSpec, Real, batch_concat

pytestmark = pytest.mark.usefixtures("unoptimized")


class Squeeze(nn.Module):
    width: int = 10

    @nn.compact
    def __call__(self, observation):
        return nn.Dense(self.width)(batch_concat(observation))


class Mine(PPO):
    pass


@pytest.mark.parametrize("agent", AGENTS)
def test_a_loaded_policy_has_its_statistics_and_they_stay_still(agent, finished):
    policy = matinee.load(finished(agent).folder)
    assert actions(policy) == actions(finished(agent).policy)
    assert policy.model.statistics.mean[ODD_KEY] == pytest.approx([100, 100], abs=3)
    if agent == "ppo":
        before = weights(policy)
        assert matinee.evaluate(policy, Gauge, 10).returns.tolist() == [3] * 10
        assert weights(policy) == before


def test_any_name_is_safe_in_a_checkpoint(tmp_path):
    names = [
        "",
        ".",
        "..",
        "a",
        "a.b",
        "a/b",
        "a/.zarray",
        "A",
        "%2F",
        "/",
        "0",
        "é ü:*?",
        "x" * 300,
    ]
    part = {name: np.full(2, i) for i, name in enumerate(names)} | {"empty": np.zeros((3, 0))}
    writer = Checkpoints(tmp_path, 1)
    writer.save(1, {}, part={"in": part})
    writer.close()
    jax.tree.map(
        np.testing.assert_array_equal, read_part(tmp_path / "1", "part", {"in": part}), {"in": part}
    )


def test_a_missing_file_is_not_read_as_zeros(tmp_path):
    part = {"big": np.random.default_rng(0).normal(size=10_000)}
    writer = Checkpoints(tmp_path, 1)
    writer.save(1, {}, part=part)
    writer.close()
    shutil.rmtree(tmp_path / "1/part/ocdbt.process_0")
    with pytest.raises(MatineeError, match="is damaged"):
        read_part(tmp_path / "1", "part", part)


def test_a_wrong_path_or_shape_is_named(finished, tmp_path):
    with pytest.raises(MatineeError, match=r"no run at .*mistyped"):
        matinee.load(tmp_path / "mistyped")
    with pytest.raises(MatineeError, match=r"no run at .*mistyped"):
        matinee.resume(tmp_path / "mistyped")
    wider = dataclasses.replace(AGENTS["ppo"], hidden=(20,))
    with pytest.raises(MatineeError, match=r"actor.*kernel: saved \(3, 4\), needed \(3, 20\)"):
        train(tmp_path / "new", wider, init_from=finished().folder)
    assert not list(tmp_path.iterdir())


def test_a_damaged_or_newer_checkpoint_is_named(copied):
    meta = copied / "checkpoints/256/meta/metadata"
    meta.write_text(json.dumps({"format": 999}))
    with pytest.raises(MatineeError, match="does not match its checksum"):
        matinee.load(copied)
    assert matinee.load(copied / "checkpoints/192").model.statistics.count == 192
    (copied / "checkpoints/256/checksums.json").unlink()
    with pytest.raises(MatineeError, match=r"format 999.*Upgrade"):
        matinee.load(copied)
    meta.write_text("")
    with pytest.raises(MatineeError, match="256 is damaged"):
        matinee.load(copied)
    shutil.rmtree(copied / "checkpoints/256")
    shutil.rmtree(copied / "checkpoints/192/model/d")
    with pytest.raises(MatineeError, match="192 is damaged"):
        matinee.load(copied)
    with pytest.raises(MatineeError, match="no evaluated policy"):
        matinee.load(copied, best=True)


def test_init_from_starts_a_new_run_from_those_weights_and_statistics(finished):
    source = finished("sac")
    run = train(None, "sac", steps=32, seed=5, init_from=source.folder)  # all warm-up
    assert run.steps == 32 and run.metrics[-1]["updates"] == 0
    jax.tree.map(np.testing.assert_array_equal, run.policy.model.params, source.policy.model.params)
    assert run.policy.model.statistics.count == 256 + 32


def test_init_from_takes_the_open_settings_of_the_network_and_names_a_clash(finished):
    source = finished("sac").folder
    agent = with_network_of(source, PPO())
    assert (agent.activation, agent.hidden, agent.layer_norm) == ("relu", (4,), "critic")
    for setting in ({"activation": "tanh"}, {"observation_limit": 3}):
        agent, (name,) = dataclasses.replace(AGENTS["sac"], **setting), setting
        with pytest.raises(MatineeError, match=f"trained with {name} (relu|10.0), .* (tanh|3.0)"):
            train(None, agent, init_from=source)


@pytest.mark.parametrize(
    ("observation", "action", "fits"),
    [
        (Category(3), Real((), -2, 2), True),
        (Category(5), Real((), -1, 1), False),
        (Category(4, start=1), Real((), -1, 1), False),
        (Real(), Real((), -1, 1), False),
        (Category(4), Real((), 0, 1), False),
    ],
)
def test_a_policy_plays_only_where_it_knows_each_code_and_may_act(observation, action, fits):
    with contextlib.nullcontext() if fits else pytest.raises(MatineeError, match="does not fit"):
        check_fit(EnvSpec(Category(4), Real((), -1, 1)), EnvSpec(observation, action))


def test_init_from_keeps_the_scale_that_ppo_s_critic_learned_on(finished):
    source = finished("ppo")
    run = train(None, "ppo", steps=32, init_from=source.folder)
    assert run.policy.model.returns.count == 256 + 32
    # Returns lie between 1 and 3 and a bit, and a critic that lost its scale would say about 0.
    assert run.metrics[-1]["value"] == pytest.approx(source.metrics[-1]["value"], abs=0.5)


def test_an_own_class_and_module_are_needed_again(tmp_path):
    agent = Mine(**vars(AGENTS["ppo"]) | {"encoder": Squeeze()})
    run = train(tmp_path, agent, steps=64)
    for given, message in [
        (None, "own agent class .*:Mine.*--agent module:object"),
        (PPO(encoder=Squeeze()), "own agent class .*:Mine, but the agent given is a PPO"),
        (SAC(), "is a SAC"),
        (Mine(), "own encoder .*:Squeeze, but the agent given has the encoder None"),
        (Mine, "own encoder .*:Squeeze, but the agent given is only a class"),
    ]:
        with pytest.raises(MatineeError, match=message):
            matinee.load(tmp_path, given)
    with pytest.raises(MatineeError, match=r"kernel: saved \(3, 10\), needed \(3, 20\)"):
        matinee.load(tmp_path, Mine(encoder=Squeeze(20)))
    # The agent supplies the code; the recorded settings stand.
    assert actions(matinee.load(tmp_path, Mine(encoder=Squeeze()))) == actions(run.policy)
    assert resume(tmp_path, agent=agent, steps=128).steps == 128


@pytest.mark.parametrize(("only", "temperature"), [(["actor"], 0.01), (["encoder"], None)])
def test_sac_does_not_start_a_trained_actor_hot(finished, only, temperature):
    agent = with_network_of(finished("sac").folder, SAC(), only)
    assert agent.initial_temperature == temperature


def test_a_checkpoint_that_may_not_be_read_is_not_passed_over(finished, monkeypatch):
    folder, stat = finished().folder, Path.stat
    latest = folder / "checkpoints" / str(finished().steps)

    def refusing(path, **options):
        if latest in path.parents:
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", refusing)
    with pytest.raises(MatineeError, match=r"Cannot read .*Permission denied"):
        matinee.load(folder)
