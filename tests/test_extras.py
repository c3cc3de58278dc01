"""Uses of the optional packages that the other tests do without."""

import contextlib

import imageio.v2 as imageio
import numpy as np
import pytest

from matinee.envs import make_env
from matinee.training.evaluation.video import recording


@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
def test_a_video_holds_its_frames(suffix, tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    path, greys = tmp_path / f"episode{suffix}", [0, 100, 200]
    with recording(path) as show:
        for grey in greys:
            show(np.full((16, 16, 3), grey, np.uint8))
    assert [frame[..., :3].mean() for frame in imageio.mimread(path)] == pytest.approx(greys, abs=3)


@pytest.mark.parametrize(
    ("package", "name", "size"), [("Box2D", "LunarLander-v3", 8), ("mujoco", "HalfCheetah-v5", 17)]
)
def test_gymnasiums_simulators_start(package, name, size):
    pytest.importorskip(package)
    with contextlib.closing(make_env(name, num_envs=2)) as lanes:
        assert lanes.reset([0, 1])[0].shape == (2, size)
