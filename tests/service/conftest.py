import os

import pytest

from tests.harness import postgres as harness


@pytest.fixture(scope="session")
def postgres():
    if not (harness.INITDB or os.environ.get("CI")):
        pytest.skip("PostgreSQL is not installed")
    with harness.postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request):
    """The value of --review-database."""
    return None if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
