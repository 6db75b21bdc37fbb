import pytest
from files.conftest import client, connect, put, root  # noqa: F401
from support import program


@pytest.fixture(autouse=True)
def bubblewrap():
    program("bwrap")
