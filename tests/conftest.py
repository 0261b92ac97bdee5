import gc
import os
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from benchmarks.faults import PRELOADED, Crew
from tests import recorder
from tests.pool import Pool

pytest.register_assert_rewrite("tests.training.judging")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Idle threads spin, which makes small models many times slower beside other processes. Tests of threads set their own.
torch.set_num_threads(1)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if hasattr(os, "SCHED_BATCH"):
    # A gloo thread that wakes up would preempt the holder of its lock, and spin. This makes messages 3 times faster.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Once for all forked workers, and not in each.
PRELOADED += ["transformers.modeling_utils", "transformers.generation.utils", "sklearn.datasets"]

SLOWEST = ("test_examples", "test_loop_examples", "test_verify", "test_faults", "test_ray", "test_demo", "test_package")


def pytest_configure(config):
    """Puts the recorder into the processes that tests start. It runs before any test module copies the environment."""
    os.environ[recorder.DIRECTORY] = directory = tempfile.mkdtemp(prefix="samestep-records-")
    config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if (every := item.get_closest_marker("every")) is not None:
            if cases[item.function] % every.args[0]:
                item.add_marker("slow")
            cases[item.function] += 1
    items.sort(key=lambda item: item.path.stem not in SLOWEST)  # So that the processes which share them end together.


@pytest.fixture(autouse=True)
def collectives_checked():
    yield
    recorder.check_files(Path(os.environ[recorder.DIRECTORY]))


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through all that was imported.


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("pool"), forked=True)
    yield pool
    pool.close()


@pytest.fixture
def forked_launch(tmp_path_factory):
    """Stands in for `samestep.launch`, with real workers that have torch imported already. It saves seconds each."""

    def launch(fn, *args, workers):
        with Crew(tmp_path_factory.mktemp("crew"), workers, fn, *args) as crew:
            codes = crew.wait()
            print(crew.output(0), end="")
            if -signal.SIGKILL in codes:
                raise RuntimeError("a worker was killed by SIGKILL")
            return [crew.result()]

    return launch


@pytest.fixture(autouse=True)
def torch_settings_restored():
    """`bitwise=True` changes settings of the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
