"""The examples and the manual's code run, and the manual's tables and links are true."""

import re
import runpy
from pathlib import Path

import pytest

from matinee.agents import PPO, SAC
from matinee.training import RunSettings
from matinee.utils.settings import hints

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    return "\n".join(blocks)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    assert runpy.run_path("page.py", run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed", "least"),
    [
        ("quick_start", r"Returns: \[ *([\d.]+)", 100),
        ("huber_sac", r"Return (-\d+)", -1000),
        ("sweep", r"0.001, seed 2: ([\d.]+)", 2),
        ("own_loop", r"last: \[ *([\d.]+)", 0.02),
        ("new_algorithm", r"Seed 0: ([\d.]+)", 5),
    ],
)
def test_an_example_learns(name, printed, least, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert float(re.search(printed, capsys.readouterr().out)[1]) > least


def test_the_reference_lists_every_setting_and_no_other():
    text = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\| `(\w+)` \|", text, re.M))
    assert listed == {*hints(PPO), *hints(SAC), *hints(RunSettings)}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
