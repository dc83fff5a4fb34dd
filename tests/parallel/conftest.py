"""The fixture `ranks`: two processes, started at the first call and shared by all the tests of a session."""

import pytest

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()
