import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matinee.agents import SAC, Replay
from matinee.agents import replay as replay_module
from matinee.utils import Block, Category, EnvSpec, Image
from matinee.utils.trees import count_bytes

insert = jax.jit(Replay.insert)
sample = jax.jit(Replay.sample, static_argnums=(2, 3, 4))


def history(cut, discount=None, valid=None):
    """Rows [T, L] whose observations are all distinct; the reward repeats the observation."""
    number = np.arange(1, cut.size + 1, dtype=np.float32).reshape(cut.shape)
    successor = np.where(cut, -number, number + cut.shape[1])
    none = np.zeros((*cut.shape, 0), bool)
    discount = np.ones_like(number) if discount is None else np.float32(discount)
    valid = np.ones_like(cut) if valid is None else valid
    return Block(number, none, None, None, None, number, successor, none, discount, cut, cut, valid)


def part(block, index):
    return jax.tree.map(lambda x: x[index], block)


def empty(block, capacity, rollout):
    return Replay.init(part(block, (0, 0)), block.cut.shape[1], capacity, rollout)


def pairs(block):
    return set(
        zip(block.observation[block.valid], block.next_observation[block.valid], strict=True)
    )


def test_every_pair_really_happened_and_none_is_lost():
    rows = history(np.arange(20)[:, None] % 3 == 2)
    replay = empty(rows, 8, 1)
    for t in range(20):
        replay = insert(replay, part(rows, slice(t, t + 1)))
        drawn = jax.device_get(sample(replay, jax.random.key(t), 200, 1, 0))
        assert drawn.valid.all()
        assert pairs(drawn) == pairs(part(rows, slice(max(t - 7, 0), t + 1)))


@given(st.integers(0, 10_000), st.integers(1, 8))
def test_windows_are_true_stretches_of_one_lane(seed, blocks):
    rng = np.random.default_rng(seed)
    valid, terminated, truncated = rng.random((3, 3 * blocks, 2)) < [[[0.9]], [[0.1]], [[0.2]]]
    rows = history(terminated | truncated | ~valid, ~terminated, valid)
    replay = empty(rows, 20, 3)
    for start in range(0, 3 * blocks, 3):
        replay = insert(replay, part(rows, slice(start, start + 3)))
    drawn = jax.device_get(sample(replay, jax.random.key(seed), 400, 3, 2))
    recent = part(rows, slice(-10, None))
    assert pairs(drawn._replace(valid=drawn.valid & (drawn.discount > 0))) == pairs(
        recent._replace(valid=recent.valid & (recent.discount > 0))
    )
    goes_on = ~drawn.cut[:-1]
    assert drawn.valid[1:][goes_on].all()
    assert (drawn.next_observation[:-1] == drawn.observation[1:])[goes_on].all()


def test_a_row_whose_final_observation_is_gone_is_not_learned_from(monkeypatch):
    monkeypatch.setattr(replay_module, "_FINAL_BYTES", 0)
    rows = history(np.arange(32)[:, None] % 2 == 1)
    replay = empty(rows, 32, 1)
    for t in range(32):
        replay = insert(replay, part(rows, slice(t, t + 1)))
    drawn = pairs(jax.device_get(sample(replay, jax.random.key(0), 1000, 1, 0)))
    assert drawn == {(a, b) for a, b in pairs(rows) if b > 0 or a > 24}


def test_no_future_is_drawn_from_an_episode_whose_terminal_observation_is_gone(monkeypatch):
    monkeypatch.setattr(replay_module, "_FINAL_BYTES", 0)
    ends = np.arange(32)[:, None] % 2 == 1
    rows = history(ends, discount=~ends)
    replay = empty(rows, 32, 1).replace(keeps_terminal=True)
    for t in range(32):
        replay = insert(replay, part(rows, slice(t, t + 1)))
    one, other = jax.random.split(jax.random.key(0))
    later = jax.jit(lambda x: x.future(x.draw(one, 1000), other, horizon=2))(replay)
    assert pairs(jax.device_get(later)) == pairs(part(rows, slice(25, None)))


def test_an_interruption_makes_no_false_pair():
    before, after = history(np.zeros((3, 1), bool)), history(np.zeros((3, 1), bool))
    after = after._replace(observation=after.observation + 50, next_observation=after.reward + 51)
    replay = insert(insert(empty(before, 8, 3), before).interrupted(), after)
    drawn = pairs(jax.device_get(sample(replay, jax.random.key(0), 200, 1, 0)))
    assert drawn == {(1, 2), (2, 3), (51, 52), (52, 53), (53, 54)}


@pytest.mark.parametrize("capacity", [10_000, 1_000_000])
def test_an_insert_writes_in_place(capacity):
    row = history(np.zeros((1, 1), bool))
    replay = jax.eval_shape(lambda: empty(row, capacity, 1))
    memory = jax.jit(Replay.insert, donate_argnums=0).lower(replay, row).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= count_bytes(replay) - 100
    assert memory.temp_size_in_bytes < 10_000


def test_image_replay_is_near_the_raw_bytes():
    spec = EnvSpec(Image((84, 84, 4)), Category(6))
    agent = SAC(capacity=100_000).resolve(spec, 4)
    replay = jax.eval_shape(lambda: agent.init(spec, jax.random.key(0), 4)).replay
    assert replay.rows.observation.dtype == np.uint8
    assert count_bytes(replay) < 1.2 * 100_000 * 84 * 84 * 4
