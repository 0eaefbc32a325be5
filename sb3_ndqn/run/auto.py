"""What `NDQN("auto", env)` chooses. docs/auto.md gives the reasons."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.extensions import is_own
from sb3_ndqn.config.kinds import TORSOS_WITH_OWN_INPUTS
from sb3_ndqn.config.options import DEFAULT, Config
from sb3_ndqn.config.rules import against_branches
from sb3_ndqn.networks.cell_codes import SMALLEST_PICTURE, coded_space, is_grid
from sb3_ndqn.networks.items import against_picking_rows
from sb3_ndqn.policies import NETWORK_KEYS
from sb3_ndqn.run.gauge import Findings
from sb3_ndqn.run.problem import Problem
from sb3_ndqn.spaces.actions import MAX_COMBINATIONS, actions_for
from sb3_ndqn.spaces.observations import by_key
from sb3_ndqn.spaces.parts import Parts
from sb3_ndqn.spaces.tables import tables_in

NAME = "auto"
Given = Mapping[str, object]
_LONGEST_PLAN = 10**7  # steps. An endless run follows the plan for these.
_FEW_COMBINATIONS = 64  # of the parts of an action. So many are each learnt on their own.
_SHORTEST_HORIZON, _LONGEST_HORIZON = 10, 200
_RETURNS_PER_GAME, _RETURNS_PER_HORIZON = 10, 16
_MODEST_EPSILON, _USUAL_EPSILON, _LEAST_EPSILON = 0.1, 0.03, 0.002
_LOOKS, _FEWEST_STEPS_PER_LOOK = 20, 1000
_UPDATES, _UPDATES_PER_SYNC, _STEPS_PER_ROLLOUT = 20_000, 100, 32
# To give any key of a group is to take charge of the group.
_GO_TOGETHER = (
    {"train_freq", "gradient_steps"},
    {"epsilon", "exploration", "exploration_fraction", "exploration_initial_eps", "exploration_final_eps"},
    {"loss", "huber_delta", "head"},
    {"target_update_interval", "tau"},
    {"torso", "downscale", "center_frames"},
)
# Any policy gets these in `learn_offline`. With DQN's defaults, values would not spread, and untried actions would win.
OFFLINE: Settings = {"target_update_interval": _UPDATES_PER_SYNC, "conservative": 0.5}
# And these in self-play. An opponent may lead anywhere, so all moves must stay known. They would bias longer returns.
SELF_PLAY: Settings = {"exploration_final_eps": 0.5, "n_steps": 1}
_REASONS = {
    ("branches", True): "the parts of an action have too many combinations to learn each",
    ("torso", "items"): 'the observations look like a table of items. If the order of its rows matters, set "mlp".',
    ("torso", "board"): "the game shows its pieces as planes of flags on a grid",
    ("torso", "compact"): "the observations are images",
    ("cell_codes", True): "a small grid of whole numbers is likely to name things",
}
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


class Outlook(NamedTuple):
    """What lies ahead in a call of `learn`, or of `learn_offline`, whose budget is in updates."""

    budget: float
    n_envs: int = 1
    start: int = 0  # the steps taken before it
    is_offline: bool = False
    is_self_play: bool = False
    is_pretrained: bool = False  # whether the model had learnt before its step 0
    has_data: bool = False  # whether the replay held any then
    plays_both_seats: bool = False
    has_branches: bool = False
    torso: object = None  # the kind of the model's
    findings: Findings = Findings()  # of the run so far
    tried: Settings | None = None  # those that have won the tryouts on a table

    @property
    def has_two_players(self) -> bool:
        return self.is_self_play or self.plays_both_seats

    @property
    def needs_care(self) -> bool:
        """Whether random actions cost more than they find. Two players must go on trying all moves in any case."""
        return bool(self.findings.is_fragile) and not self.has_two_players


def choose(problem: Problem, budget: float) -> Settings:
    """Return all that a new model on one env would choose at the start."""
    space, fixed = problem.observations, for_problem(problem, {})
    return {"policy": policy_for(space)} | fixed | for_run(space, Outlook(budget, torso=fixed.get("torso")), {})


def resolved(policy: Any, env: Any) -> Any:
    """Return the policy that SB3 is to build."""
    if policy != NAME:
        return policy
    if env is None:
        raise ValueError('The policy "auto" goes by the spaces. Pass an env, or use NDQN.from_spaces.')
    return policy_for(env.observation_space)


def policy_for(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if _has_pictures(space) else "MlpPolicy"


def for_problem(problem: Problem, given: Given) -> Settings:
    """Choose what is fixed once the model is built."""
    space, policy_kwargs = problem.observations, given.get("policy_kwargs")
    own_layers = (NETWORK_KEYS | _STREAM_KEYS) & set(policy_kwargs if isinstance(policy_kwargs, Mapping) else ())
    chosen: Settings = {"autoscale": True, "loss": "mse", "n_steps": _n_steps(space, given)}
    settings = DEFAULT.changed(**given)
    if _wants_branches(problem, settings) and not own_layers - _STREAM_KEYS:
        chosen |= {"branches": True, "average_weights": 200}  # without it, some part's choice is always off
    wants_pixels = own_layers - _STREAM_KEYS or _IMAGE_OPTIONS & {name for name in given if given[name]}
    keeps_layers = own_layers or wants_pixels or given.get("cell_codes")
    if not keeps_layers and (shaped := _shaped_torso(problem, settings.changed(**not_given(chosen, given)))):
        return not_given(chosen | {"torso": shaped}, given)
    if any(map(is_grid, by_key(space).values())) and not (wants_pixels or problem.is_normalized):
        chosen["cell_codes"] = True
    if not own_layers and not _has_pictures(space):
        layers = [64] if given.get("recurrent") else [64 if _is_wide(space) else 128, 128]
        chosen["torso"] = {"kind": "mlp", "layers": layers}
    elif not own_layers and isinstance(space, spaces.Box):
        chosen |= {"torso": "compact", "downscale": _downscale(space.shape[1:]), "center_frames": True}
    return not_given(chosen, given)


def _wants_branches(problem: Problem, settings: Config) -> bool:
    sizes = Parts(problem.actions, settings.bins).sizes
    if math.prod(sizes) > MAX_COMBINATIONS or len(sizes) == 1:
        return len(sizes) > 1
    are_allowed = problem.mask_width in (0, sum(sizes)) and not against_branches(settings)
    return are_allowed and math.prod(sizes) > _FEW_COMBINATIONS


def _shaped_torso(problem: Problem, settings: Config) -> str | None:
    flat = actions_for(problem.actions, settings.bins, settings.branches).flat
    if problem.has_items(flat):
        is_picked = tables_in(problem.observations, flat).picked
        return None if is_picked and against_picking_rows(vars(settings)) else "items"
    return "board" if problem.plays_both_seats and problem.has_board else None  # on MinAtar it only costs time


def for_run(space: spaces.Space, run: Outlook, given: Given) -> Settings:
    """Choose what depends on the budget."""
    rate = 2e-3 if given.get("recurrent") else 1e-3
    left = run.budget / (run.start + run.budget) if 0 < run.budget < math.inf else 1.0
    chosen: Settings = {"learning_rate": Decay(rate, rate / 20, left)}
    is_costly = _is_wide(space) or run.torso in TORSOS_WITH_OWN_INPUTS
    chosen["batch_size"] = 32 if _has_pictures(space) or _reads_many_rows(space, run) else 64 if is_costly else 128
    chosen["n_steps"] = SELF_PLAY["n_steps"] if run.has_two_players else _n_steps(space, given)
    if run.is_offline:
        chosen |= {"gamma": 0.99, "munchausen": False, "weight_decay": 0.0} | OFFLINE | (run.tried or {})
    else:
        total = int(np.clip(run.start + run.budget, 1, _LONGEST_PLAN))
        chosen |= _horizon(total, chosen["n_steps"], run) | {"conservative": 0.0}
        chosen |= _pace(total, run.n_envs, is_costly, given) | _exploration(total, run, given)
        chosen["weight_decay"] = _weight_decay(space, run, given)
        chosen["munchausen"] = run.needs_care and not run.has_branches  # together they take twice the time
    return not_given(chosen, given)


def steps_between_looks(total: float) -> int:
    return int(np.clip(total, _LOOKS * _FEWEST_STEPS_PER_LOOK, _LONGEST_PLAN)) // _LOOKS


def in_words(chosen: Settings) -> str:
    """List the choices, and give the reason for those that follow the problem's shape."""
    lines = ["auto chose:"]
    for name, value in chosen.items():
        reason = _REASONS.get((name, value)) if isinstance(value, str | bool) else None
        lines += [f"  {name}: {value}{f', as {reason}' if reason else ''}"] if value else []
    return "\n".join(lines)


def change_in_words(step: int, findings: Findings, changed: Settings) -> str:
    """Say what the run has shown, and which choices follow from that."""
    reasons = {
        "a random action can lose a long game": findings.is_fragile,
        f"every game is cut off after {findings.time_limit} steps": findings.time_limit,
        f"the state forgets within {findings.memory} steps": findings.memory,
    }
    why = " and ".join(filter(reasons.get, reasons)) or "its earlier finding no longer holds"
    return f"auto chose at step {step:,}, as {why}: " + ", ".join(f"{name}={value}" for name, value in changed.items())


def _horizon(total: int, n_steps: int, run: Outlook) -> Settings:
    """Look as far ahead as the data allows, but no further than a game lasts or its state remembers."""
    horizon = min(0.55 * total**0.5, _LONGEST_HORIZON)
    if (time_limit := run.findings.time_limit) is not None:
        n_steps = min(n_steps, max(time_limit // _RETURNS_PER_GAME, 1))
        horizon = min(horizon, time_limit)
    if (memory := run.findings.memory) is not None:
        longest = 1 if run.has_branches else max(memory - 1, 1)  # with branches, some part is random at most steps
        n_steps = min(n_steps, longest)
        horizon = min(horizon, _RETURNS_PER_HORIZON * n_steps)  # each return adds the luck of a maximum
    return {"gamma": round(1 - 1 / max(horizon, _SHORTEST_HORIZON), 3), "n_steps": n_steps}


def _weight_decay(space: spaces.Space, run: Outlook, given: Given) -> float:
    """It keeps a small network from fitting noise. Games of two players have none, and lose by it."""
    may_be_pretrained = is_own(run.torso) or given.get("policy_kwargs")
    would_fade = given.get("noisy") or given.get("recurrent")
    return 0.0 if may_be_pretrained or would_fade or run.has_two_players or _has_pictures(space) else 0.3


def _pace(total: int, n_envs: int, is_costly: bool, given: Given) -> Settings:
    """A short run is taken to mean a slow env, whose steps are worth more updates."""
    updates_per_step = float(np.clip(_UPDATES / (2 if is_costly else 1) / total, 1 / 8, 1))
    updates_per_step /= 4 if given.get("recurrent") else 1
    train_freq = max(_STEPS_PER_ROLLOUT // n_envs, 1)
    return {
        "train_freq": train_freq,
        "gradient_steps": math.ceil(updates_per_step * train_freq * n_envs),
        "target_update_interval": max(round(_UPDATES_PER_SYNC / updates_per_step), n_envs),
    }


def _exploration(total: int, run: Outlook, given: Given) -> Settings:
    warm_up = int(np.clip(total // 50, 100, 2000))
    finds_rewards = any(map(given.get, ("bonus", "exploration", "replay_buffer_class")))  # if it may learn meanwhile
    waits = not (run.has_data or run.is_pretrained or finds_rewards or "learning_starts" in given)
    return {"learning_starts": warm_up, "wait_for_rewards": 8 * waits, "epsilon": _epsilon(total, warm_up, run)}


def _epsilon(total: int, warm_up: int, run: Outlook) -> dict[int, float]:
    """Explore for longer where no random action can lose the game, and far less where one soon does."""
    decay = max(round(min(total / 5, 100 * total**0.5)), 1000)
    last = SELF_PLAY["exploration_final_eps"] if run.is_self_play else 0.25 if run.plays_both_seats else _USUAL_EPSILON
    first = max(_MODEST_EPSILON, last) if run.is_pretrained else 1.0
    if run.needs_care:
        return {warm_up: first, warm_up + decay // 3: _MODEST_EPSILON, warm_up + 2 * decay: _LEAST_EPSILON}
    if run.findings.time_limit is not None and total // 2 > warm_up + decay:
        return {warm_up: first, total // 2: max(_MODEST_EPSILON, last), total: last}
    return {warm_up: first, warm_up + decay: last}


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


def _reads_many_rows(space: spaces.Space, run: Outlook) -> bool:
    """Whether each transition goes through the network as dozens of rows."""
    rows = sum(part.shape[0] for part in by_key(space).values() if len(part.shape or ()) == 2)
    return run.torso == "items" and rows > 24


def _is_wide(space: spaces.Space) -> bool:
    """Whether the first layer would take most of an update's time."""
    return spaces.flatdim(coded_space(space)) > 1000


def not_given(chosen: Settings, given: Iterable[str]) -> Settings:
    """Leave out the choices of whose group the user has taken charge."""
    taken = set(given).union(*(group for group in _GO_TOGETHER if group & set(given)))
    return {name: value for name, value in chosen.items() if name not in taken}
