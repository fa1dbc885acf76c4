"""The cases of cuda_cases.py, on the mock driver."""

import sys

import cuda_cases
import pytest
from rig import OUTCORE


@pytest.mark.parametrize("case", cuda_cases.DRIVER_CASES)
def test_a_case_holds_without_wrap_and_with_it(rig, case):
    for command in cuda_cases.commands(sys.executable, OUTCORE, case):
        rig.card.used = 0
        rig.run(*command)
