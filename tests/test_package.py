"""The package as a whole: its public names, the direction of its imports, and that it installs."""

import ast
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import samestep
import samestep.train

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "samestep"

SHARED = {"dividing", "torch_private", "reporting", "nested", "scalars", "tensors", "version"}
PARTS = SHARED | {"kernels", "optim", "workers", "data", "precision", "parallel", "checkpoint", "weights", "record"}
MAY_IMPORT = {
    "torch_private": set(),
    "reporting": set(),
    "dividing": set(),
    "version": set(),
    "nested": {"torch_private"},
    "scalars": set(),
    "tensors": {"torch_private", "nested", "scalars"},
    "kernels": SHARED,
    "optim": SHARED | {"kernels"},
    "workers": SHARED,
    "precision": SHARED | {"optim"},
    "data": SHARED | {"workers"},
    "checkpoint": SHARED | {"workers"},
    "record": SHARED | {"workers", "checkpoint"},
    "parallel": SHARED | {"workers", "precision", "optim", "kernels"},
    "weights": SHARED | {"workers", "data", "optim", "parallel", "checkpoint"},
    "training": PARTS,
    "train": PARTS,
    "engine": PARTS | {"training"},
    "__init__": PARTS | {"training", "engine"},
    "cli": PARTS | {"training", "engine", "train", "__init__"},
    "__main__": {"cli"},
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package == "samestep":
                yield part if part in MAY_IMPORT else "__init__"


def test_imports_point_one_way():
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        assert set(imported_parts(path)) - {part} <= MAY_IMPORT[part], path


PUBLIC = {
    samestep: "EMA Engine PerWorker Step StepResult launch optim read_record",
    samestep.optim: "SGD Adam AdamW RMSprop LAMB Shampoo Muon OptimizerModule wrap add_arguments from_arguments build "
    "register",
    samestep.train: "get_device get_devices prepare_model prepare_data_loader accelerate prepare_optimizer backward "
    "enable_reproducibility",
}
ENGINE = """
    prepare_model prepare_optimizer prepare_ema prepare_data_loader init_components autocast to_device
    steps backward backward_global unscale discard step
    gather mean evaluate barrier print main_first is_filler log track
    checkpoint save load full_state_dict profile empty_weights export
"""


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_the_public_names_are_the_promised_ones_and_have_docstrings(module):
    assert sorted(module.__all__) == sorted(PUBLIC[module].split())
    for name in module.__all__:
        assert getattr(module, name).__doc__, name


def test_the_engines_members_are_the_promised_ones_and_have_docstrings():
    members = {name: member for name, member in vars(samestep.Engine).items() if not name.startswith("_")}
    assert sorted(members) == sorted(ENGINE.split())
    assert [name for name, member in members.items() if not inspect.getdoc(member)] == []
    attributes = [name for name in vars(samestep.Engine(device="cpu")) if not name.startswith("_")]
    assert sorted(attributes) == ["device", "devices", "is_main", "local_rank", "rank", "world_size"]


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_no_compiler_and_no_ray():
    modules = run(sys.executable, "-c", "import sys, samestep, samestep.train; print(*sys.modules)").split()
    heavy = {"llvmlite", "numba", "triton", "ray", "torch._dynamo", "torch.distributed.tensor"}
    assert heavy.isdisjoint(modules)


def test_a_wheel_installed_outside_the_checkout_runs_the_demo_and_writes_nothing_to_itself(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(SOURCE, checkout / "src" / "samestep", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, checkout)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    shutil.rmtree(checkout)
    assert (site / "samestep" / "py.typed").exists()
    installed = sorted(site.rglob("*"))
    # -S leaves out the .pth file that points to the checkout.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if entry.endswith("-packages"))])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    command = sys.executable, "-S", site / "bin" / "samestep", "demo", "--steps", "2", "--workers", "1"
    assert "Held-out loss" in run(*command, cwd=tmp_path, env=environment)
    assert sorted(site.rglob("*")) == installed
