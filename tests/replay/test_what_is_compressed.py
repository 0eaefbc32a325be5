import numpy as np
import pytest
from gymnasium import spaces

from sb3_ndqn.replay.observations import StoredObservations


@pytest.mark.parametrize(
    ("space", "is_compressed"),
    [
        (spaces.Box(0, 1, (10, 10, 10), bool), False),
        (spaces.MultiBinary([10, 10, 6]), False),
        (spaces.Box(0, 1, (8, 8, 111), bool), True),
        (spaces.Box(0, 255, (10, 10, 6), np.uint8), True),
    ],
)
def test_a_small_board_of_flags_is_kept_as_it_is(space, is_compressed):
    assert bool(StoredObservations(space, 4, 1, 1, False).state_dict()["compressed"]) == is_compressed
