import pytest

from tests.server import models, servers

KEY = "the-key-of-the-tests"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("model"), *models.taught("qwen"))


@pytest.fixture(scope="package")
def server(folder, tmp_path_factory):
    """One real process for most tests, since a start takes many seconds."""
    with servers.command(folder, tmp_path_factory.mktemp("server") / "log", key=KEY) as running:
        yield running


@pytest.fixture
def untouched():
    return models.taught("qwen")[0]


@pytest.fixture
def tokenizer():
    return models.taught("qwen")[1]
