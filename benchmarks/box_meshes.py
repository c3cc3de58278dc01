"""Go1 without a download. Its meshes are only drawn, never collided, so boxes can stand in."""

from pathlib import Path

GO1_PARTS = ("trunk", "hip", "thigh", "thigh_mirror", "calf")


def write_menagerie(folder: Path) -> Path:
    """Make `folder` serve as Playground's copy of MuJoCo Menagerie, for Go1 alone."""
    import trimesh

    assets = folder / "unitree_go1" / "assets"
    assets.mkdir(parents=True, exist_ok=True)
    box = trimesh.creation.box(extents=[0.04] * 3)
    for part in GO1_PARTS:
        box.export(assets / f"{part}.stl")
    return folder
