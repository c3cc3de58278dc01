"""Runs that an earlier release wrote, by tests/support/make_stored_runs.py."""

import json
import shutil

import chex
import numpy as np
import pytest
from make_stored_runs import stored_run
from run_toys import AGENTS, actions, resume, train

import matinee
from matinee.storage.checkpoints import FORMAT, read_meta
from matinee.storage.folder import read_config


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_loads_acts_as_recorded_and_resumes(agent, number, tmp_path):
    folder = shutil.copytree(stored_run(agent, number), tmp_path / agent)
    assert read_meta(folder / "checkpoints" / "128")["format"] == number
    recorded = json.loads((folder / "actions.json").read_text())
    np.testing.assert_allclose(actions(matinee.load(folder)), recorded, atol=1e-5)
    run = resume(folder, steps=192)
    assert [row["step"] for row in run.metrics] == [64, 128, 192]
    assert run.metrics[2]["updates"] > run.metrics[1]["updates"] > 0
    assert run.policy.model.statistics.count == 192
    # What format 1 did not have stays off in its runs.
    config = read_config(folder)
    assert config["stagger"] == config.get("search_std", number > 1) == (number > 1)
    assert number > 1 or config.get("steer_kl") is None


@pytest.mark.usefixtures("unoptimized")
def test_a_new_run_starts_from_the_weights_of_the_first_format():
    source = stored_run("sac", 1)
    run = train(None, "sac", steps=32, init_from=source)  # all warm-up
    chex.assert_trees_all_equal(run.policy.model.params, matinee.load(source).model.params)
