"""These tests read published models' configs and templates, which this repository lacks."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def published():
    if "DISAGG_PUBLIC_DATA" not in os.environ:
        pytest.fail("set DISAGG_PUBLIC_DATA to a folder with models/ for configs, and templates/")
    return Path(os.environ["DISAGG_PUBLIC_DATA"]) / "models"
