"""Features together, through the public interface."""

import dataclasses

import gym_toys
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from jax_toys import Everything

import matinee
from matinee.agents import PPO, SAC
from matinee.utils.specs import leaves

pytestmark = pytest.mark.usefixtures("unoptimized")
AGENTS = {
    "ppo": PPO(hidden=(8,), rollout=8, epochs=1, minibatches=2),
    "sac": SAC(hidden=(8,), batch=8, warmup=16, capacity=128, updates_per_step=0.25),
}
ALL_SPACES = spaces.Dict(
    [
        ("uneven", spaces.Box(np.array([0, -0.1]), np.array([5, 0.1]), dtype=np.float64)),
        ("open", spaces.Box(np.float32([-np.inf, 0, -1]), np.float32([np.inf, np.inf, 1]))),
        ("scalar", spaces.Box(-2, 2, (), np.float16)),
        ("whole", spaces.Box(-3, 7, (2, 2), np.int8)),
        ("flags", spaces.Box(0, 1, (2,), bool)),
        ("nested", spaces.Tuple([spaces.Discrete(3, start=-5), spaces.MultiBinary([2, 1])])),
        ("grid", spaces.MultiDiscrete([[2, 3], [1, 4]], np.int16, start=[[1, 0], [7, -2]])),
        ("either", spaces.OneOf([spaces.Discrete(2), spaces.Box(1, 2, (2,))])),
    ]
)


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_every_space_serves_as_observation_and_as_action(name, tmp_path):
    # The environment raises on any action outside its space.
    run = matinee.train(
        AGENTS[name],
        lambda: gym_toys.Sampler(ALL_SPACES, ALL_SPACES),
        64,
        num_envs=2,
        eval_episodes=2,
        out=tmp_path,
        quiet=True,
    )
    assert run.metrics[-1]["updates"] > 0
    loaded = matinee.load(tmp_path)
    ALL_SPACES.seed(0)
    for seed in range(10):
        assert ALL_SPACES.contains(loaded(ALL_SPACES.sample(), key=jax.random.key(seed)))
    assert "nested/0" not in loaded.model.statistics.mean
    assert matinee.to_onnx(loaded, tmp_path / "policy.onnx").stat().st_size


@pytest.mark.parametrize("source", ["info", "method"])
def test_nothing_illegal_reaches_a_host_environment(source):
    run = matinee.train(AGENTS["sac"], lambda: gym_toys.Masked(source), 64, num_envs=2, quiet=True)
    assert run.metrics[-1]["eval_length"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "memory"), [("ppo", "lstm"), ("sac", "gru")])
def test_everything_at_once_trains_resumes_and_exports(name, memory, tmp_path):
    # A constant rate, because extending a run stretches its schedule.
    sizes = {"memory_size": 8, "sequence": 4, "schedule": "constant"}
    agent = dataclasses.replace(AGENTS[name], memory=memory, **sizes)
    env, settings = (
        Everything(),
        {"num_envs": 2, "log_every": 32, "eval_episodes": 0, "quiet": True},
    )
    whole = matinee.train(agent, env, 128, **settings)
    matinee.train(agent, env, 64, out=tmp_path, **settings)
    resumed = matinee.resume(tmp_path, 128, env=env, quiet=True)
    jax.tree.map(
        np.testing.assert_array_equal, resumed.policy.model.params, whole.policy.model.params
    )
    assert [row["episode/illegal"] for row in resumed.metrics] == [0] * 4

    policy = matinee.load(tmp_path)
    graph = onnxruntime.InferenceSession(matinee.to_onnx(policy, tmp_path / "policy.onnx"))
    types = {x.name: x.type[7:-1].replace("float", "float32") for x in graph.get_inputs()}
    assert not any("secret" in name for name in types)
    ours, theirs = None, np.zeros((1, 8))
    for seed in range(3):
        state, observation = jax.device_get(env.reset(jax.random.key(seed)))
        del observation["secret"]
        mask = matinee.utils.batch_concat(env.action_masks(state), 0)
        action, ours = policy.step(observation, ours, mask)
        feed = {f"observation/{path}": x[None] for path, x in leaves(observation).items()}
        feed |= {"action_mask": mask[None], "memory": theirs}
        names = ["next_memory", *(f"action/{path}" for path in action)]
        theirs, *actions = graph.run(names, {k: np.asarray(x, types[k]) for k, x in feed.items()})
        for expected, exported in zip(action.values(), actions, strict=True):
            np.testing.assert_allclose(exported[0], expected, atol=1e-4)
