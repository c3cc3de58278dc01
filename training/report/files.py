"""From run folders to a report's files."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from ...utils.errors import MatineeError
from ..folder import write_text, writing
from .figures import choose_colours, draw
from .groups import compare
from .page import as_page
from .runs import read_runs
from .table import as_csv

Place: TypeAlias = str | PathLike[str]


def write_report(
    folders: Place | Iterable[Place],
    out: Place,
    *,
    csv: Place | None = None,
    figures: Place | None = None,
) -> list[Path]:
    """Compare the runs in or below `folders` on the page `out`, and return the files written.

    `csv` is a file for a row per seed, and `figures` a folder for each figure as a PDF.
    """
    # A slip such as `--out runs/a/*` must not replace one of a run's own files.
    for path, suffix in (out, ".html"), (csv, ".csv"):
        if path is not None and (Path(path).suffix.lower() != suffix or Path(path).is_dir()):
            raise MatineeError(f"{path} should be a file whose name ends in {suffix}.")
    given = [folders] if isinstance(folders, str | PathLike) else folders
    environments = compare(read_runs([Path(folder) for folder in given]))
    colours, forms = choose_colours(environments), ["svg"] if figures is None else ["svg", "pdf"]
    drawn = {name: draw(name, groups, colours, forms) for name, groups in environments.items()}

    contents: dict[Path, str | bytes] = {Path(out): as_page(environments, colours, drawn)}
    if csv is not None:
        contents[Path(csv)] = as_csv(environments)
    if figures is not None:
        for stem, own in zip(_stems(drawn), drawn.values(), strict=True):
            contents |= {Path(figures, f"{stem}-{kind}.pdf"): own[kind]["pdf"] for kind in own}
    for file, content in contents.items():
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                write_text(file, content)
            else:
                file.write_bytes(content)
    return list(contents)


def _stems(names: Iterable[str]) -> list[str]:
    """File names that LaTeX and Windows accept, and that differ even where case is ignored."""
    stems: dict[str, str] = {}
    for name in names:
        stem = base = re.sub(r"\W+", "-", name)[-60:].strip("-") or "env"
        count = 1
        while stem.casefold() in stems:
            stem = f"{base}-{(count := count + 1)}"
        stems[stem.casefold()] = stem
    return list(stems.values())
