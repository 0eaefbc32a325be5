"""What a reader returns in place of a class, a function or an object. Only a `Gate` makes the real thing of it."""

import io
import pickle
import re
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import IO, Any, NamedTuple

# Modules and classes that files of earlier releases name, with their present names.
_MOVED = {
    "sb3_ndqn.exploration": "sb3_ndqn.acting",
    "sb3_ndqn.learning.heads": "sb3_ndqn.networks.heads",
    "sb3_ndqn.envs.masks:_ArrayWithMasks": "sb3_ndqn.spaces.masks:ArrayWithMasks",
    "sb3_ndqn.envs.masks:_DictWithMasks": "sb3_ndqn.spaces.masks:DictWithMasks",
    "sb3_ndqn.envs.masks:ReportFinalMask": "sb3_ndqn.envs.adapters.last_step:ReportFinalMask",
    "sb3_ndqn.envs.masks.ReportFinalMask": "sb3_ndqn.envs.adapters.last_step.ReportFinalMask",
    "sb3_ndqn.common.layout:Field": "sb3_ndqn.spaces.layout:Leaf",
    "sb3_ndqn.replay.samplers:UniformSampler": "sb3_ndqn.replay.samplers:Sampler",
    "sb3_ndqn.replay.samplers.UniformSampler": "sb3_ndqn.replay.samplers.Sampler",
    "sb3_ndqn.replay.rewards": "sb3_ndqn.replay.returns",
    "sb3_ndqn.auto": "sb3_ndqn.run.auto",
    "sb3_ndqn.envs.adapting": "sb3_ndqn.envs.adapters.adapting",
    "sb3_ndqn.envs.gym_vector": "sb3_ndqn.envs.adapters.gym_vector",
    "sb3_ndqn.envs.plain_spaces": "sb3_ndqn.envs.adapters.plain_spaces",
    "sb3_ndqn.envs.native_atari": "sb3_ndqn.envs.atari.vec_env",
    "sb3_ndqn.envs.atari_game": "sb3_ndqn.envs.atari.game",
    "sb3_ndqn.envs.emulator": "sb3_ndqn.envs.atari.emulator",
    "sb3_ndqn.envs.screens": "sb3_ndqn.envs.atari.screens",
    "sb3_ndqn.envs.rom": "sb3_ndqn.envs.atari.rom",
    "sb3_ndqn.envs.whole_games:real_reset": "sb3_ndqn.envs.adapters.playing:_reset",
    "sb3_ndqn.envs.masks:_reset": "sb3_ndqn.envs.adapters.playing:_reset",
    "sb3_ndqn.envs.masks:_step_wait": "sb3_ndqn.envs.adapters.playing:_step_wait",
    "sb3_ndqn.envs.bonus_wrappers": "sb3_ndqn.envs.exploration.bonus_wrappers",
    "sb3_ndqn.envs.sparse": "sb3_ndqn.envs.exploration.sparse",
    "sb3_ndqn.envs.episode_cap": "sb3_ndqn.envs.adapters.episode_cap",
    "sb3_ndqn.envs.self_play": "sb3_ndqn.envs.games.self_play",
    "sb3_ndqn.envs.self_play_games": "sb3_ndqn.envs.games.pettingzoo_games",
    "sb3_ndqn.envs.self_play_seats": "sb3_ndqn.envs.games.seats",
    "sb3_ndqn.envs.resumable": "sb3_ndqn.envs.state.resumable",
    "sb3_ndqn.common.actions": "sb3_ndqn.spaces.actions",
    "sb3_ndqn.common.masks": "sb3_ndqn.spaces.masks",
    "sb3_ndqn.common.layout": "sb3_ndqn.spaces.layout",
    "sb3_ndqn.common.transition": "sb3_ndqn.transition",
    "sb3_ndqn.common.schedules": "sb3_ndqn.config.schedules",
}
_MOVED_START = re.compile(f"^({'|'.join(map(re.escape, _MOVED))})(?=$|[.:])")


class Pickled(NamedTuple):
    """A pickle, and the keys and indices that lead from its value to the part that is meant."""

    content: bytes
    route: tuple[Any, ...] = ()

    def run(self) -> Any:
        """Unpickle the part, which runs whatever code the pickle holds."""
        return reduce(getitem, self.route, unpickle(self.content))


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """A value that needs code. Its `form` says what `path` and `content` are.

    - "import": the class or function of that import path.
    - "enum": the member of that class whose value is `content`.
    - "enum_name": the member whose name is `content`.
    - "named_tuple": an instance of that class with the items in `content`.
    - "object": an instance of that class with the attributes in `content`.
    - "pickle": nothing but `pickled` can build it, and `path` only serves to name it in messages.
    """

    form: str
    path: str
    content: Any = None
    pickled: Pickled | None = None

    def __repr__(self) -> str:
        return self.path.replace(":", ".")


def present_path(path: str) -> str:
    """Translate an import path that an earlier release recorded."""
    return _MOVED_START.sub(lambda match: _MOVED[match[0]], path)


def unpickle(source: bytes | IO[bytes]) -> Any:
    """Load a trusted pickle, which may name modules that have moved since. Any code in the pickle runs."""
    return MovedUnpickler(io.BytesIO(source) if isinstance(source, bytes) else source).load()


class MovedUnpickler(pickle.Unpickler):
    """Python's own unpickler, with the present names of what has moved."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*present_path(f"{module}:{name}").split(":"))
