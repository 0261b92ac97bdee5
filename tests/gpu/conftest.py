import pytest

from tests.pool import Pool


@pytest.fixture(scope="session")
def nccl(tmp_path_factory):
    """As `pool`, over NCCL. Where there are too few GPUs, the workers share them."""
    pool = Pool(tmp_path_factory.mktemp("nccl"), backend="nccl")
    yield pool
    pool.close()
