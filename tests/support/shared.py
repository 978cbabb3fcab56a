"""Test data: our own fixtures, and results of other projects that may lie beside the checkout."""

import json
from pathlib import Path

import pytest

VECTORS = Path(__file__).resolve().parents[3] / "shared" / "vectors"
FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def vector(name):
    if not (VECTORS / name).exists():
        pytest.skip(f"the reference data ../shared/vectors/{name} is not here")
    return VECTORS / name


def vectors(name):
    return json.loads(vector(name).read_text())
