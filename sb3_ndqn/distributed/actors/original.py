"""The learner's env as actors get it: a copy, and what `set_attr` and `env_method` have done that the copy lacks."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any

import cloudpickle
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.envs.copying import RECORDED_METHODS, copy_of
from sb3_ndqn.spaces import masks

_MAX_CALLS = 10_000  # of each name, so that a callback that only reads cannot push out what another has set


class Original:
    """It notes the env's calls from now on, also between two calls of `learn`."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.copy, self.calls = env, b"", 0
        self._calls_before_run = 0
        self._by_name: defaultdict[str, deque[tuple[int, bytes]]] = defaultdict(partial(deque, maxlen=_MAX_CALLS))
        base = env.unwrapped
        vars(base).update({name: partial(self._call, name, getattr(base, name)) for name in RECORDED_METHODS})

    def copy_again(self) -> None:
        """If a reset has since opened what cannot be copied, the earlier copy stands."""
        self._calls_before_run = self.calls
        try:
            self.copy, is_whole = copy_of(self.env)
        except ValueError:
            if not self.copy:
                raise
        else:
            if is_whole:
                self._by_name.clear()

    def calls_after(self, count: int) -> tuple[bytes, ...]:
        """Oldest first."""
        newest = (takewhile(lambda each: each[0] > count, reversed(own)) for own in self._by_name.values())
        return tuple(call for _, call in sorted(each for own in newest for each in own))

    def calls_of_run(self) -> list[tuple[str, bytes]]:
        """Return the calls since `learn` began, for a snapshot. A program that resumes makes the earlier ones again."""
        numbered = ((number, name, call) for name, own in self._by_name.items() for number, call in own)
        return [(name, call) for number, name, call in sorted(numbered) if number > self._calls_before_run]

    def note_call(self, name: str, call: bytes) -> None:
        """Have every actor repeat this pickled call."""
        self.calls += 1
        self._by_name[name].append((self.calls, call))

    def _call(self, method: str, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs["attr_name" if method == "set_attr" else "method_name"]
        if name == masks.METHOD:
            return own(*args, **kwargs)
        try:
            call = cloudpickle.dumps((method, args, kwargs))
        except Exception as error:  # pickling a user's argument can raise anything
            raise ValueError(
                f"Actors cannot repeat {method}({name!r}), as its arguments cannot be pickled ({error}). "
                "Pass plain values, such as a file's path in place of the open file."
            ) from error
        result = own(*args, **kwargs)
        self.note_call(name, call)
        return result


def repeat_calls(env: VecEnv, calls: Iterable[bytes]) -> None:
    for method, args, kwargs in map(cloudpickle.loads, calls):
        getattr(env.unwrapped, method)(*args, **kwargs)
