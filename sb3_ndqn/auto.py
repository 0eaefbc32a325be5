"""What `NDQN("auto", env)` chooses. docs/defaults.md gives the reasons."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn import settings
from sb3_ndqn.common.aliases import Settings
from sb3_ndqn.common.spaces import by_key
from sb3_ndqn.networks.cell_codes import coded_space, is_grid
from sb3_ndqn.policies import NETWORK_KEYS

NAME = "auto"
_LONGEST_PLAN = 10**7  # steps. An endless run follows the plan for these.
_STEPS_PER_ROLLOUT = 32
# To give any key of a group is to take charge of the group.
_GO_TOGETHER = (
    {"train_freq", "gradient_steps"},
    {"epsilon", "exploration", "exploration_fraction", "exploration_initial_eps", "exploration_final_eps"},
    {"loss", "huber_delta", "head"},
    {"target_update_interval", "tau"},
    {"torso", "downscale", "center_frames"},
)
T = dict(
    width=128,
    norm="layer",
    lr=1e-3,
    floor=0.05,
    batch=128,
    updates=20000,
    n=5,
    sync=100,
    horizon=0.4,
    eps=0.02,
    explore=0.2,
    repeat=1,
    most=1,
    wait=8,
    rw=64,
    rb=128,
    rr=4,
    rlr=2e-3,
)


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
    is_pretrained: bool = False  # whether the model had learnt before its step 0
    is_offline: bool = False
    has_data: bool = False  # whether the replay held any before step 0


def choose(
    observation_space: spaces.Space, action_space: spaces.Space, budget: float, given: Mapping[str, object] = {}
) -> Settings:
    """All that a new model on one env would choose, beside the arguments that are `given`."""
    network = for_spaces(observation_space, given)
    return {"policy": policy_for(observation_space)} | network | for_run(observation_space, Run(budget), given)


def policy_for(space: spaces.Space) -> str:
    return (
        "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if _has_pictures(space) else "MlpPolicy"
    )


def for_spaces(space: spaces.Space, given: Mapping[str, object]) -> Settings:
    """What is fixed once the model is built."""
    policy_kwargs = given.get("policy_kwargs")
    own_layers = NETWORK_KEYS & set(policy_kwargs if isinstance(policy_kwargs, Mapping) else ())
    has_own_extractor = "torso" in given or bool(own_layers - {"net_arch"})
    chosen: Settings = {"autoscale": True, "n_steps": 1 if given.get("replay_buffer_class") else T["n"], "loss": "mse"}
    if any(map(is_grid, by_key(space).values())) and not has_own_extractor and not given.get("augment"):
        chosen |= {"cell_codes": True}
    if not own_layers and not _has_pictures(space):
        chosen |= {
            "torso": {"kind": "mlp", "layers": [64 if _is_wide(space) else T["width"], T["width"]], "norm": T["norm"]}
        }
    elif not own_layers and isinstance(space, spaces.Box):
        sides = space.shape[1:]
        factor = max(each for each in range(1, 17) if each == 1 or all(s % each == 0 and s >= 36 * each for s in sides))
        chosen |= {"torso": "compact", "downscale": factor, "center_frames": True}
    if given.get("recurrent") and "torso" in chosen and not _has_pictures(space):
        chosen |= {"torso": {"kind": "mlp", "layers": [T["rw"]], "norm": T["norm"]}}
    if T["repeat"] > 1:
        chosen["exploration_repeat"] = T["repeat"]
    return _not_given(chosen, given)


def for_run(space: spaces.Space, run: Run, given: Mapping[str, object]) -> Settings:
    """What depends on the budget."""
    has_pictures = _has_pictures(space)
    rate, batch_size = T["lr"], 32 if has_pictures else 64 if _is_wide(space) else T["batch"]
    if given.get("recurrent"):
        rate, batch_size = T["rlr"], T["rb"]
    if run.is_offline:
        chosen: Settings = {"gamma": 0.99, "target_update_interval": T["sync"], "conservative": 0.5}
        return _not_given(chosen | {"learning_rate": Decay(rate, rate * T["floor"]), "batch_size": batch_size}, given)
    total = int(np.clip(run.start + run.budget, 1, _LONGEST_PLAN))
    # A short run is taken to mean a slow env, whose steps are worth more updates.
    updates_per_step = float(np.clip(T["updates"] / (2 if _is_wide(space) else 1) / total, 1 / 8, T["most"]))
    if given.get("recurrent"):
        updates_per_step /= T["rr"]
    train_freq = max(_STEPS_PER_ROLLOUT // run.n_envs, 1)
    left = run.budget / (run.start + run.budget) if 0 < run.budget < math.inf else 1.0
    warm_up = int(np.clip(total // 50, 100, 2000))
    first_epsilon = 0.1 if run.is_pretrained else 1.0
    chosen = {
        "learning_rate": Decay(rate, rate * T["floor"], left),
        "batch_size": batch_size,
        "gamma": round(1 - 1 / float(np.clip(T["horizon"] * total**0.5, 10, 200)), 3),
        "learning_starts": warm_up,
        "wait_for_rewards": 0 if run.has_data or run.is_pretrained or "learning_starts" in given else T["wait"],
        "train_freq": train_freq,
        "gradient_steps": math.ceil(updates_per_step * train_freq * run.n_envs),
        "target_update_interval": max(round(T["sync"] / updates_per_step), run.n_envs),
        "epsilon": {
            warm_up: first_epsilon,
            warm_up + max(round(min(total * T["explore"], 100 * total**0.5)), 1000): T["eps"],
        },
        "conservative": 0.0,
    }
    return _not_given(chosen, given)


def changed_by_user(chosen: Settings, present: Mapping[str, object]) -> set[str]:
    """The settings that are no longer as they were `chosen`."""
    before, now = settings.checked(chosen), settings.checked({name: present[name] for name in chosen})
    return {name for name in chosen if before[name] != now[name]}


def in_words(chosen: Settings) -> str:
    return "\n".join(["auto chose:", *(f"  {name}: {value}" for name, value in chosen.items() if value)])


def _has_pictures(space: spaces.Space) -> bool:
    return any(is_image_space(part) and not is_grid(part) for part in by_key(space).values())


def _is_wide(space: spaces.Space) -> bool:
    """Whether the first layer would take most of an update's time."""
    return spaces.flatdim(coded_space(space)) > 1000


def _not_given(chosen: Settings, given: Mapping[str, object]) -> Settings:
    taken = set(given).union(*(group for group in _GO_TOGETHER if group & given.keys()))
    return {name: value for name, value in chosen.items() if name not in taken}
