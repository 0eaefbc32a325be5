"""What `set_attr` and `env_method` have done to the learner's env, which its copies must repeat."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import cloudpickle
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.envs.state.copying import RECORDED_METHODS
from sb3_ndqn.spaces import masks

Calls = list[tuple[str, bytes]]  # the name and the pickle of each
_MAX_CALLS = 10_000  # of each name, so that a callback that only reads cannot push out what another has set


class EnvCalls:
    """Notes the calls of an env from now on. They are numbered from 1."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self.count = 0
        self.by_name: defaultdict[str, deque[tuple[int, str, bytes]]] = defaultdict(partial(deque, maxlen=_MAX_CALLS))
        base = env.unwrapped
        vars(base).update({name: partial(self._call, name, getattr(base, name)) for name in RECORDED_METHODS})

    def after(self, number: int) -> Calls:
        """Return the calls that followed the one of this number, oldest first."""
        newer = (takewhile(lambda each: each[0] > number, reversed(own)) for own in self.by_name.values())
        return [(name, call) for _, name, call in sorted(each for own in newer for each in own)]

    def note(self, name: str, call: bytes) -> None:
        self.count += 1
        self.by_name[name].append((self.count, name, call))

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
        self.note(name, call)
        return result


def repeat_calls(env: VecEnv, calls: Calls) -> None:
    for _, call in calls:
        method, args, kwargs = cloudpickle.loads(call)
        getattr(env.unwrapped, method)(*args, **kwargs)
