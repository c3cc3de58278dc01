import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_toys import always, play

from matinee.envs import make_env
from matinee.envs.playground import adapt
from matinee.utils import MatineeError

playground = pytest.importorskip("mujoco_playground")
mujoco, mjx = pytest.importorskip("mujoco"), pytest.importorskip("mujoco.mjx")
ConfigDict = pytest.importorskip("ml_collections").ConfigDict

SLIDER = """<mujoco><option timestep="0.1" gravity="0 0 0"/><worldbody><body>
<joint name="x" type="slide"/><geom size="0.1" mass="1" contype="0" conaffinity="0"/>
</body></worldbody><actuator><motor joint="x"/></actuator></mujoco>"""


class Slider(playground.MjxEnv):
    """A mass on a rail. The policy sees its speed, and the critic its mass as well."""

    xml_path, action_size = "", 1
    mj_model = mujoco.MjModel.from_xml_string(SLIDER)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, config=None, config_overrides=None):
        super().__init__(config or slider_config(), config_overrides)
        self._mjx_model = mjx.put_model(self.mj_model, impl="jax")

    def reset(self, rng):
        return self._state(mjx.make_data(self.mj_model, impl="jax"))

    def step(self, state, action):
        return self._state(playground.step(self.mjx_model, state.data, action))

    def _state(self, data):
        observation = {"state": data.qvel, "privileged_state": self.mjx_model.body_mass[1:]}
        return playground.State(data, observation, jnp.ones(()), jnp.zeros(()), {}, {})


def slider_config():
    return ConfigDict({"ctrl_dt": 0.1, "sim_dt": 0.1, "episode_length": 3, "impl": "jax"})


def random_mass(model, rng):
    factors = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=2))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": factors[:, None] * model.body_mass}), in_axes


@pytest.mark.slow
def test_each_lane_keeps_its_own_physics_across_episodes_and_in_its_state():
    lanes = make_env(adapt(Slider(), random_mass))
    assert lanes.spec.privileged == ("privileged_state",)
    state, first, _ = jax.jit(lanes.reset)(keys := jax.random.split(jax.random.key(0), 4))
    masses = np.asarray(first["privileged_state"])
    assert len(set(masses.ravel())) == 4

    # As after a resume: other lanes, which have seen nothing but the saved arrays.
    resumed = make_env(adapt(Slider(), random_mass))

    def push(state):
        return jax.lax.scan(lambda s, _: resumed.step(keys, s, jnp.ones((4, 1))), state, length=6)

    _, step = jax.jit(push)(jax.device_get(state))
    assert (step.observation["privileged_state"] == masses).all()
    speeds = np.array([1, 2, 3, 1, 2, 3])[:, None, None] * 0.1 / masses
    np.testing.assert_allclose(step.next_observation["state"], speeds, rtol=1e-5)
    assert step.ended[:, 0].tolist() == [False, False, True] * 2 and step.discount.all()


@pytest.mark.parametrize(("env_args", "distinct"), [({}, 4), ({"randomize": False}, 1)])
def test_a_registered_randomiser_is_used_unless_switched_off(monkeypatch, env_args, distinct):
    suite = playground.dm_control_suite
    monkeypatch.setitem(suite._envs, "PendulumSwingup", Slider)
    monkeypatch.setattr(playground.registry, "get_domain_randomizer", lambda name: random_mass)
    monkeypatch.setattr(Slider, "step", lambda self, state, action: state)
    lanes = make_env("playground:PendulumSwingup", env_args=env_args, privileged=())
    _, first, _ = jax.jit(lanes.reset)(jax.random.split(jax.random.key(0), 4))
    assert len(np.unique(first["privileged_state"])) == distinct and not lanes.spec.privileged


@pytest.mark.slow
def test_a_real_task_truncates_at_its_episode_length_and_starts_afresh():
    env_args = {"episode_length": 6, "action_repeat": 2}
    lanes = make_env("playground:PendulumSwingup", env_args=env_args)
    _, step = play(lanes, always(np.ones(1)), 9)
    assert step.ended[:, 0].tolist() == [False, False, True] * 3
    assert step.discount.all() and step.valid.all()
    starts, lasts = step.observation[step.ended], step.next_observation[step.ended]
    assert (starts[:, 2] == 0).all() and (lasts[:, 2] != 0).all()  # the angular velocity
    assert len(set(starts[:, 0])) == 6


def test_mistakes_are_named_and_nothing_is_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr(playground._src.mjx_env, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(playground.registry, "load", lambda *_: pytest.fail("must not load"))
    with pytest.raises(MatineeError, match="Menagerie"):
        make_env("playground:Go1JoystickFlatTerrain")
    with pytest.raises(MatineeError, match="Did you mean 'CartpoleBalance'"):
        make_env("playground:CartPoleBalance")
    with pytest.raises(MatineeError, match="episode_len"):
        make_env("playground:CartpoleBalance", env_args={"episode_len": 5})
