"""Keeping a `replay_buffer_class` of the user's in a snapshot, as a pickle."""

from copy import copy
from functools import partial
from types import SimpleNamespace

import cloudpickle
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ndqn.encoding.references import unpickle


def capture_foreign(buffer: ReplayBuffer) -> partial[None]:
    """Return a function that pickles the buffer into a file, without its attributes that cannot be pickled."""
    kept = copy(buffer)
    for name, value in vars(buffer).items():
        try:
            cloudpickle.dump(value, SimpleNamespace(write=lambda data: None))
        except Exception:  # as with a lock or an open file, of which a resumed program has its own
            delattr(kept, name)
    return partial(cloudpickle.dump, kept)


def restore_foreign(pickled: bytes, buffer: ReplayBuffer) -> None:
    """Give the buffer the pickled attributes, but for those that belong to this process. The pickle runs."""
    saved = vars(unpickle(pickled))
    vars(buffer).update({name: value for name, value in saved.items() if name not in ("env", "device")})
