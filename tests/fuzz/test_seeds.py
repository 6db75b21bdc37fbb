"""The fuzz targets still reach their parsers. This needs no fuzzer."""

import pytest
from fuzz.targets import TARGETS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds(name, tmp_path):
    target = TARGETS[name]
    for seed in target.seeds:
        assert target.check(seed, tmp_path), seed
