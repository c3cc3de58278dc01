"""Runs that an earlier release wrote, by tests/support/make_stored_runs.py."""

import json
import shutil

import numpy as np
import pytest
from make_stored_runs import STORED
from run_toys import AGENTS, actions, resume

import matinee


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("agent", AGENTS)
def test_a_stored_run_loads_acts_as_recorded_and_resumes(agent, tmp_path):
    folder = shutil.copytree(STORED / agent, tmp_path / agent)
    recorded = json.loads((folder / "actions.json").read_text())
    np.testing.assert_allclose(actions(matinee.load(folder)), recorded, atol=1e-5)
    run = resume(folder, steps=192)
    assert [row["step"] for row in run.metrics] == [64, 128, 192]
    assert run.metrics[2]["updates"] > run.metrics[1]["updates"] > 0
    assert run.policy.model.statistics.count == 192
