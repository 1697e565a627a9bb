import pytest
from serving import client_of

import freesam


@pytest.fixture(scope="session")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint)


@pytest.fixture(scope="session")
def client(sam):
    return client_of(sam)
