import tomllib
from pathlib import Path

import pytest

import samestep
from samestep.cli import main


def test_the_command_prints_the_packages_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"samestep {project.get('version', samestep.__version__)}\n"
