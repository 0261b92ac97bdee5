import pytest

from tests.weights import tiny


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """A directory for each kind of tiny model. Tests must not change them."""
    root = tmp_path_factory.mktemp("hub")
    return {kind: tiny.write(kind, root / kind) for kind in ("gpt2", "llama", "mixtral", "t5", "untied-t5", "bert")}
