"""A few of the comparisons with torch, on kernels that check every index."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sb3_ndqn.native.kernels.compiling import entry_point
from sb3_ndqn.native.kernels.rows import copy_floats

HERE = Path(__file__)
COMBINATIONS = "test_heads_noise_ensembles_and_memory_agree_with_torch_in_any_combination"
CASES = [f"{name}[{seed}]" for name in ("test_mlps_agree_with_torch", COMBINATIONS) for seed in range(4)]
IS_CHECKING = os.getenv("NUMBA_BOUNDSCHECK") == "1"


@pytest.mark.skipif(not IS_CHECKING, reason="it would write past an array's end")
def test_an_index_out_of_bounds_raises():
    copy = entry_point(lambda source, target: copy_floats(source, 0, len(source), target, 0))
    with pytest.raises(IndexError):
        copy(np.zeros(64, np.float32), np.zeros(63, np.float32))


@pytest.mark.skipif(IS_CHECKING, reason="this process checks already")
def test_the_kernels_stay_within_their_arrays():
    tests = [f"{HERE}::test_an_index_out_of_bounds_raises"]
    tests += [f"{HERE.with_name('test_kernels.py')}::{case}" for case in CASES]
    checking = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}  # unoptimised code compiles sooner
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, env=os.environ | checking, capture_output=True, text=True)
    assert f"{len(tests)} passed" in run.stdout, run.stdout[-3000:]
