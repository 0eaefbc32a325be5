"""Keeping a `replay_buffer_class` of the user's in a snapshot, as a pickle."""

from copy import copy
from types import SimpleNamespace

import cloudpickle
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.persistence.archive import Streamed

_OF_THE_PROCESS = ("env", "device")


def capture_foreign(buffer: ReplayBuffer) -> Streamed:
    """Leave out the attributes that cannot be pickled, such as locks and open files. A resume keeps its own."""
    kept = copy(buffer)
    for name in [name for name, value in vars(kept).items() if not can_pickle(value)]:
        delattr(kept, name)
    return Streamed(lambda file: cloudpickle.dump(kept, file))


def restore_foreign(pickled: bytes, buffer: ReplayBuffer) -> None:
    saved = vars(unpickle(pickled))
    vars(buffer).update({name: value for name, value in saved.items() if name not in _OF_THE_PROCESS})


def can_pickle(value: object) -> bool:
    try:
        cloudpickle.dump(value, SimpleNamespace(write=lambda data: None))
    except Exception:  # pickling a user's object can raise anything
        return False
    return True
