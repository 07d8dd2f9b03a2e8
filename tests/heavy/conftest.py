"""Tests that need large libraries, or minutes. `make test-all` runs them."""

import pytest


@pytest.fixture
def store_url():
    return None
