"""Passing on to the actors what callbacks do to the training env, as a curriculum does."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import cloudpickle
from stable_baselines3.common.vec_env import VecEnv

_METHODS = ("set_attr", "env_method")
_MAX_KEPT = 10_000  # for actors that start later


class EnvCalls:
    def __init__(self) -> None:
        self.count = 0
        self._calls: deque[bytes] = deque(maxlen=_MAX_KEPT)

    @contextmanager
    def recording(self, env: VecEnv) -> Iterator[None]:
        base = env.unwrapped
        vars(base).update({name: partial(self._call, base, name) for name in _METHODS})
        try:
            yield
        finally:
            for name in _METHODS:
                delattr(base, name)

    def since(self, count: int) -> tuple[bytes, ...]:
        """Those after the first `count`, oldest first."""
        return tuple(islice(reversed(self._calls), self.count - count))[::-1]

    def _call(self, base: VecEnv, method: str, /, *args: Any, **kwargs: Any) -> Any:
        call = cloudpickle.dumps((method, args, kwargs))
        result = getattr(type(base), method)(base, *args, **kwargs)
        self._calls.append(call)
        self.count += 1
        return result


def repeat_calls(env: VecEnv, calls: Iterable[bytes]) -> None:
    for method, args, kwargs in map(cloudpickle.loads, calls):
        getattr(env.unwrapped, method)(*args, **kwargs)
