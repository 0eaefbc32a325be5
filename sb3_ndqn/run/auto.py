"""What `NDQN("auto", env)` chooses. docs/auto.md gives the reasons."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config import options as settings
from sb3_ndqn.networks.cell_codes import SMALLEST_PICTURE, coded_space, is_grid
from sb3_ndqn.policies import NETWORK_KEYS
from sb3_ndqn.spaces.observations import by_key

NAME = "auto"
Given = Mapping[str, object]
_LONGEST_PLAN = 10**7  # steps. An endless run follows the plan for these.
_UPDATES, _UPDATES_PER_SYNC, _STEPS_PER_ROLLOUT = 20_000, 100, 32
# To give any key of a group is to take charge of the group.
_GO_TOGETHER = (
    {"train_freq", "gradient_steps"},
    {"epsilon", "exploration", "exploration_fraction", "exploration_initial_eps", "exploration_final_eps"},
    {"loss", "huber_delta", "head"},
    {"target_update_interval", "tau"},
    {"torso", "downscale", "center_frames"},
)
# While the choice on the right stands, the user's setting on the left would have no effect.
_HIDDEN_BY = {
    "exploration_fraction": "epsilon",
    "exploration_initial_eps": "epsilon",
    "exploration_final_eps": "epsilon",
    "huber_delta": "loss",
}
# Any policy gets these in `learn_offline`. With DQN's defaults, values would not spread, and untried actions would win.
_OFFLINE: Settings = {"target_update_interval": _UPDATES_PER_SYNC, "conservative": 0.5}
# And these in self-play. An opponent may lead anywhere, so all moves must stay known. They would bias longer returns.
_SELF_PLAY: Settings = {"exploration_final_eps": 0.5, "n_steps": 1}
_SAVED = ("is_auto", "given", "chosen", "head_start")
_STREAM_KEYS = {"net_arch", "activation_fn"}
_IMAGE_OPTIONS = {"torso", "downscale", "center_frames", "augment"}


@dataclass(frozen=True)
class Decay:
    """A learning rate that falls in a line, from when the share `since` of the run is left."""

    start: float
    end: float
    since: float = 1.0

    def __call__(self, progress_remaining: float) -> float:
        return self.end + (self.start - self.end) * min(max(progress_remaining / self.since, 0), 1)

    def __repr__(self) -> str:
        return f"{self.start:g} falling to {self.end:g}"


class Run(NamedTuple):
    """A call of `learn`, or of `learn_offline`, whose budget is in updates."""

    budget: float
    n_envs: int = 1
    start: int = 0  # the steps taken before it
    is_offline: bool = False
    is_self_play: bool = False
    is_pretrained: bool = False  # whether the model had learnt before its step 0
    has_data: bool = False  # whether the replay held any then


def choose(space: spaces.Space, budget: float) -> Settings:
    """All that a new model on one env with these observations would choose."""
    return {"policy": policy_for(space)} | for_spaces(space, {}) | for_run(space, Run(budget), {})


def policy_for(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if _has_pictures(space) else "MlpPolicy"


def for_spaces(space: spaces.Space, given: Given) -> Settings:
    """What is fixed once the model is built."""
    policy_kwargs = given.get("policy_kwargs")
    own_layers = (NETWORK_KEYS | _STREAM_KEYS) & set(policy_kwargs if isinstance(policy_kwargs, Mapping) else ())
    chosen: Settings = {"autoscale": True, "loss": "mse", "n_steps": _n_steps(space, given)}
    wants_pixels = own_layers - _STREAM_KEYS or _IMAGE_OPTIONS & {name for name in given if given[name]}
    if any(map(is_grid, by_key(space).values())) and not wants_pixels:
        chosen["cell_codes"] = True
    if not own_layers and not _has_pictures(space):
        layers = [64] if given.get("recurrent") else [64 if _is_wide(space) else 128, 128]
        chosen["torso"] = {"kind": "mlp", "layers": layers}
    elif not own_layers and isinstance(space, spaces.Box):
        chosen |= {"torso": "compact", "downscale": _downscale(space.shape[1:]), "center_frames": True}
    return _not_given(chosen, given)


def for_run(space: spaces.Space, run: Run, given: Given) -> Settings:
    """What depends on the budget."""
    rate = 2e-3 if given.get("recurrent") else 1e-3
    left = run.budget / (run.start + run.budget) if 0 < run.budget < math.inf else 1.0
    chosen: Settings = {"learning_rate": Decay(rate, rate / 20, left)}
    chosen["batch_size"] = 32 if _has_pictures(space) else 64 if _is_wide(space) else 128
    chosen["n_steps"] = _SELF_PLAY["n_steps"] if run.is_self_play else _n_steps(space, given)
    if run.is_offline:
        chosen |= {"gamma": 0.99} | _OFFLINE
    else:
        total = int(np.clip(run.start + run.budget, 1, _LONGEST_PLAN))
        horizon = float(np.clip(0.55 * total**0.5, 10, 200))  # looking further ahead takes more data
        chosen |= {"gamma": round(1 - 1 / horizon, 3), "conservative": 0.0}
        chosen |= _pace(space, total, run.n_envs, given) | _exploration(total, run, given)
    return _not_given(chosen, given)


class Chooser:
    """Sets the options of a model that its user has left open. Its memory is among the model's attributes too."""

    MEMORY = ("_is_auto", "_given", "_chosen", "_head_start", "_planned_run")

    def __init__(self, attributes: Settings, defaults: Given) -> None:
        self._attributes, self._defaults = attributes, defaults

    @property
    def chosen(self) -> Settings:
        """The choices that stand. Under a named policy, there are some only offline and in self-play."""
        return self._attributes["_chosen"]

    @property
    def head_start(self) -> list[bool]:
        """Whether the model had learnt before its step 0, and whether its replay held data then."""
        return self._attributes["_head_start"]

    def begin(self, is_auto: bool, is_normalized: bool) -> None:
        """Start a new model's memory, and choose what is fixed once it is built."""
        self._attributes.update(_is_auto=is_auto, _chosen={}, _head_start=[False, False], _planned_run=None)
        if is_auto:
            given = self._given() | ({"cell_codes": False} if is_normalized else {})  # which leaves no whole numbers
            self.adopt(for_spaces(self._attributes["observation_space"], given))

    def plan(self, run: Run) -> None:
        """Choose for a run. One that begins at step 0 notes its head start, and later calls reuse that note."""
        if not self._attributes["_is_auto"]:
            needed = _OFFLINE if run.is_offline else _SELF_PLAY if run.is_self_play else {}
            self._replace(_not_given(needed, self._given()) if needed else {})
            return
        if not run.is_offline:
            self._attributes["_planned_run"] = run
            if run.start == 0:
                self._attributes["_head_start"] = [run.is_pretrained, run.has_data]
        self._choose_for(run)
        if run.start == 0:
            print(in_words({"policy": policy_for(self._attributes["observation_space"])} | self.chosen))

    def recall_head_start(self, head_start: list[bool] | None) -> None:
        """Choose again for a resumed run, whose first start may have had data or training that this one skipped."""
        if head_start is not None and head_start != self.head_start:
            self._attributes["_head_start"] = head_start
            if self._attributes["_planned_run"] is not None:
                self._choose_for(self._attributes["_planned_run"])

    def adopt(self, chosen: Settings) -> None:
        """Take up these choices. Earlier ones stay, unless the user has taken charge of their group."""
        everything = self.chosen | chosen
        if not self._attributes["_is_auto"]:  # whose offline choices end with their run
            everything = {name: value for name, value in everything.items() if name not in _OFFLINE}
        self._replace(_not_given(everything, self._given().keys() - settings.NETWORK_OPTIONS) if everything else {})

    def leave_to_user(self, names: Collection[str]) -> None:
        """Note that the user has set these options, and take back any choice that would hide them."""
        hiding = {_HIDDEN_BY.get(name) for name in names} & (self.chosen.keys() - names)
        kept = {name: value for name, value in self.chosen.items() if name not in names and name not in hiding}
        self._attributes.update({name: self._defaults[name] for name in hiding if name is not None})
        self._attributes.update(_chosen=kept, _given=sorted({*self._attributes["_given"], *names}))

    def state_dict(self) -> StateDict:
        return {name: self._attributes[f"_{name}"] for name in _SAVED}

    def load_state_dict(self, state: StateDict) -> None:
        self._attributes.update({f"_{name}": state[name] for name in _SAVED})

    def _choose_for(self, run: Run) -> None:
        is_pretrained, has_data = self.head_start
        run = run._replace(is_pretrained=is_pretrained, has_data=has_data)
        self.adopt(for_run(self._attributes["observation_space"], run, self._given()))

    def _replace(self, chosen: Settings) -> None:
        dropped = self.chosen.keys() - chosen.keys()
        undone = {name: self._defaults[name] for name in dropped - self._given().keys()} if dropped else {}
        self._attributes.update(settings.checked(chosen | undone), _chosen=chosen)

    def _given(self) -> Settings:
        """Return the user's own settings: those passed or assigned, and any that differ from what we left there."""
        attributes = self._attributes
        for name in settings.OPTIONS.keys() - attributes["_given"]:
            expected = self.chosen.get(name, self._defaults[name])
            if settings.checked({name: attributes[name]}) != settings.checked({name: expected}):
                attributes["_given"] = sorted([*attributes["_given"], name])
        return {name: attributes.get(name) for name in attributes["_given"]}


def in_words(chosen: Settings) -> str:
    return "\n".join(["auto chose:", *(f"  {name}: {value}" for name, value in chosen.items() if value)])


def _pace(space: spaces.Space, total: int, n_envs: int, given: Given) -> Settings:
    """A short run is taken to mean a slow env, whose steps are worth more updates."""
    updates_per_step = float(np.clip(_UPDATES / (2 if _is_wide(space) else 1) / total, 1 / 8, 1))
    updates_per_step /= 4 if given.get("recurrent") else 1
    train_freq = max(_STEPS_PER_ROLLOUT // n_envs, 1)
    return {
        "train_freq": train_freq,
        "gradient_steps": math.ceil(updates_per_step * train_freq * n_envs),
        "target_update_interval": max(round(_UPDATES_PER_SYNC / updates_per_step), n_envs),
    }


def _exploration(total: int, run: Run, given: Given) -> Settings:
    warm_up = int(np.clip(total // 50, 100, 2000))
    decay = max(round(min(total / 5, 100 * total**0.5)), 1000)
    last = _SELF_PLAY["exploration_final_eps"] if run.is_self_play else 0.03
    first = max(0.1, last) if run.is_pretrained else 1.0
    finds_rewards = any(map(given.get, ("bonus", "exploration", "replay_buffer_class")))  # if it may learn meanwhile
    waits = not (run.has_data or run.is_pretrained or finds_rewards or "learning_starts" in given)
    return {
        "learning_starts": warm_up,
        "wait_for_rewards": 8 * waits,
        "epsilon": {warm_up: first, warm_up + decay: last},
    }


def _n_steps(space: spaces.Space, given: Given) -> int:
    """Measurements change little in a step. Among discrete states, one random action spoils more of a return."""
    if given.get("replay_buffer_class"):
        return 1
    return 5 if any(isinstance(part, spaces.Box) for part in by_key(space).values()) else 3


def _downscale(sides: tuple[int, ...]) -> int:
    factors = range(1, min(min(sides) // SMALLEST_PICTURE, 16) + 1)
    return max((factor for factor in factors if not any(side % factor for side in sides)), default=1)


def _has_pictures(space: spaces.Space) -> bool:
    """Whether it has an image that is large enough for convolutions."""
    return any(is_image_space(part) and sorted(part.shape)[1] >= SMALLEST_PICTURE for part in by_key(space).values())


def _is_wide(space: spaces.Space) -> bool:
    """Whether the first layer would take most of an update's time."""
    return spaces.flatdim(coded_space(space)) > 1000


def _not_given(chosen: Settings, given: Iterable[str]) -> Settings:
    taken = set(given).union(*(group for group in _GO_TOGETHER if group & set(given)))
    return {name: value for name, value in chosen.items() if name not in taken}
