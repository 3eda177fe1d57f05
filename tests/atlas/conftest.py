import pytest

from tests.specimens import trained_cnn


@pytest.fixture(scope="session")
def trained():
    """Tells the three colours apart. Tests must leave it as it is."""
    return trained_cnn()
