"""Reference data made by other projects. It lies beside the checkout, and may be absent."""

import json
from pathlib import Path

import pytest

VECTORS = Path(__file__).resolve().parents[3] / "shared" / "vectors"


def vectors(name):
    if not (VECTORS / name).exists():
        pytest.skip(f"the reference data ../shared/vectors/{name} is not here")
    return json.loads((VECTORS / name).read_text())
