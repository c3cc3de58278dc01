"""Who may write to a run folder, and what is never lost."""

import re
import shutil
from pathlib import Path

import gym_toys
import pytest
from run_toys import COUNTING, Gauge, contents, resume, rows, saved, train, weights

import matinee
from matinee import MatineeError
from matinee.training.folder import new_folder, replacing

pytestmark = pytest.mark.usefixtures("unoptimized")


def test_generated_names_suit_windows_and_are_not_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda form: "20270101-120000")
    folder = new_folder("ppo", 'ale_py:ALE/Pong-v5 <a>|"b"?*\\')
    assert folder.parent == Path("runs") and re.fullmatch(r"[\w.-]+\w", folder.name)
    folder.mkdir(parents=True)
    assert new_folder("ppo", 'ale_py:ALE/Pong-v5 <a>|"b"?*\\') != folder


def test_force_replaces_a_run_at_a_relative_path_and_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = Path("runs/my test")
    first = train(out, steps=128, checkpoint_every=64)
    mine = [out / name for name in ("notes.txt", "checkpoints/64 copy/x", "seed-1/config.yaml")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with pytest.raises(MatineeError, match="already holds a run"):
        train(out)
    second = train(out, steps=32, seed=1, force=True)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert saved(out) == ["32", "64 copy"] and rows(out) == second.metrics
    assert weights(matinee.load(out)) == weights(second.policy) != weights(first.policy)
    assert not any(re.search(r'[<>:"|?*]', str(path)) for path in out.rglob("*"))


@pytest.mark.parametrize("name", ["config.yaml", "versions.json", "checkpoints/100/weights"])
def test_force_never_touches_files_that_only_share_a_runs_names(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
    (tmp_path / name).write_text("[{}]")
    with pytest.raises(MatineeError, match="Choose another folder"):
        train(tmp_path, force=True)
    assert contents(tmp_path) == {Path(name): b"[{}]"}


def test_a_forced_start_that_fails_leaves_the_old_run_whole(copied):
    before = contents(copied)
    with pytest.raises(MatineeError, match="Nowhere"):
        train(copied, env="Nowhere-v0", force=True)
    with pytest.raises(MatineeError, match="cannot replace the one that it starts from"):
        train(copied, init_from=copied, force=True)
    with pytest.raises(RuntimeError, match="gearbox"):
        train(copied, env=lambda: gym_toys.Faulty("raise", seed=None), force=True)
    with pytest.raises(MatineeError, match="reward is not finite"):
        train(copied, env=lambda: gym_toys.Faulty("reward", seed=None), force=True)
    assert contents(copied) == before


@pytest.mark.parametrize("name", ["ppo[lr=1e-3]", "what?/**/{a,b}"])
def test_a_path_that_looks_like_a_pattern_is_just_a_path(name, tmp_path, finished):
    train(tmp_path / name, steps=128)
    resume(tmp_path / name, steps=256)
    assert saved(tmp_path / name) == ["128", "256"]
    assert weights(matinee.load(shutil.move(tmp_path / name, tmp_path / "plain")))
    sound = shutil.copytree(finished().folder, tmp_path / name)
    assert weights(matinee.load(sound)) == weights(finished().policy)


@pytest.mark.parametrize("name", ["seed-7", "checkpoints", "checkpoints/32"])
def test_force_follows_no_link_into_another_run(name, copied, tmp_path):
    out, before = shutil.copytree(copied, tmp_path / "out"), contents(copied)
    targets = {"seed-7": ".", "checkpoints": "checkpoints", "checkpoints/32": "checkpoints/256"}
    shutil.rmtree(out / name, ignore_errors=True)
    (out / name).symlink_to(copied / targets[name])
    train(out, steps=64, force=True)
    assert contents(copied) == before and saved(out) == ["64"]


def test_a_seed_is_not_written_through_a_link_into_another_run(copied, tmp_path):
    before = contents(copied)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/seed-1").symlink_to(copied)
    with pytest.raises(MatineeError, match="is a link to the run"):
        train(tmp_path / "out", seeds=2, force=True)
    assert contents(copied) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml", "checkpoints/256/meta/metadata"])
def test_an_export_replaces_no_part_of_a_run(name, copied, finished):
    before = contents(copied)
    with pytest.raises(MatineeError, match="belongs to the run"):
        matinee.to_onnx(finished().policy, copied / name)
    assert contents(copied) == before


def test_a_second_writer_is_refused(tmp_path):
    def intrude(row):
        with pytest.raises(MatineeError, match="Another process is writing"):
            resume(tmp_path)
        with pytest.raises(MatineeError, match="Another process is writing"):
            train(tmp_path, force=True)

    assert train(tmp_path, env=Gauge, steps=64, callback=intrude).metrics == rows(tmp_path) != []


def test_a_file_in_the_folders_place_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MatineeError, match=r"Cannot write .*file"):
        train(tmp_path / "file/run", env=COUNTING)


def test_two_writers_of_one_file_do_not_share_a_draft(tmp_path):
    path = tmp_path / "policy.onnx"
    with replacing(path) as slow:
        slow.write_text("slow")
        with replacing(path) as quick:
            quick.write_text("quick")
        assert path.read_text() == "quick"
    assert path.read_text() == "slow" and list(tmp_path.iterdir()) == [path]
