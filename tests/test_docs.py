"""The manual's code runs, and the manual builds."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import samestep
import samestep.train
from benchmarks.faults import fork_server

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """A page's Python blocks as one script, each line under the number that it has on the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def exit_code_of(script):
    # A process for each page, since pages register optimizers and change torch's settings. Forking saves the imports.
    process = fork_server().Process(target=runpy.run_path, args=(str(script), None, "__main__"))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    return process.exitcode


# test_loop_examples.py runs the recipes, on several workers.
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if script_of(page) and page.name not in ("recipes.md", "language-models.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text(script_of(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    assert exit_code_of(script) == 0, f"the traceback's line numbers are those of {page.name}"


def test_a_failing_block_is_noticed(tmp_path):
    page, script = tmp_path / "page.md", tmp_path / "page.py"
    page.write_text("# Title\n```python\nx = 1\n```\nWords.\n```python\nassert x == 2\n```\n")
    script.write_text(script_of(page))
    assert script.read_text().splitlines()[6] == "assert x == 2"
    assert exit_code_of(script) == 1


def test_the_manual_builds_with_every_public_name_in_its_reference(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = {
        f"{module.__name__}.{name}" for module in (samestep, samestep.optim, samestep.train) for name in module.__all__
    }
    names |= {f"samestep.Engine.{name}" for name in vars(samestep.Engine) if not name.startswith("_")}
    anchors = set(re.findall(r'id="([\w.]+)"', (tmp_path / "api" / "index.html").read_text(encoding="utf-8")))
    assert names - anchors - {"samestep.optim"} == set()
