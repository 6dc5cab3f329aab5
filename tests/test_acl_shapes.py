"""A seeded sample of the Arm Compute Library's test shapes. `python tests/acl_shapes.py` runs them all."""

import random

import pytest
from acl_shapes import DTYPES, KINDS, listed, multiplies, problems

SMALL = 3e6  # multiplies


@pytest.mark.needs("shared")
@pytest.mark.parametrize("target", ["cpu", "neon", "opencl"], indirect=True)
def test_a_shape_of_each_kind_in_each_dtype(target):
    choose = random.Random(target).choice
    small = {
        kind: [shape for shape in listed(kind) if multiplies(shape) < SMALL and len(shape.get("shapes", ())) < 4]
        for kind in KINDS
    }
    assert not problems([(kind, choose(small[kind]), dtype) for kind in KINDS for dtype in DTYPES], target)
