"""A PettingZoo game whose agents move at once, as a vector env with a place for each agent."""

import time
from collections.abc import Hashable
from copy import deepcopy
from statistics import fmean
from typing import Any, TypedDict

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.games.amendments import PLAYED_IN
from sb3_ndqn.envs.games.pettingzoo_games import Game, dump_game, load_game, require_like_agents
from sb3_ndqn.infos import TIMEOUT

_STARTED = time.time()


class _Round(TypedDict):
    """The game under way, as plain data for snapshots."""

    shown: list[Hashable]  # the agent in each place
    observations: dict[Hashable, Any]
    scores: dict[Hashable, float]
    steps: int


class TeamVecEnv(VecEnv):
    """A PettingZoo `ParallelEnv` whose agents are alike, so that one model plays them all, each for its own reward.

    Each of the `possible_agents` has a place in the vector env. While it is absent, its place repeats an agent that
    is there, and the action for that place is ignored. A game's score is the mean of its agents' returns.

    :param parallel_env: The game
    """

    has_stand_ins = True

    def __init__(self, parallel_env: Game) -> None:
        require_like_agents(parallel_env)
        self.game = parallel_env
        self.render_mode = getattr(parallel_env, "render_mode", None)
        self._places = {agent: place for place, agent in enumerate(parallel_env.possible_agents)}
        first = parallel_env.possible_agents[0]
        own_spaces = deepcopy((parallel_env.observation_space(first), parallel_env.action_space(first)))
        super().__init__(len(self._places), *own_spaces)
        self.np_random = np.random.default_rng()
        self._round = _Round(shown=[], observations={}, scores={}, steps=0)

    def reset(self) -> Any:
        if self._seeds[0] is not None:
            self.np_random = np.random.default_rng(self._seeds[0])
        self.reset_infos = self._begin_game(self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        return self._batch()

    def step_async(self, actions: np.ndarray) -> None:
        as_taken = int if isinstance(self.action_space, spaces.Discrete) else deepcopy
        self._actions = {agent: as_taken(actions[self._places[agent]]) for agent in self._round["shown"]}

    def step_wait(self) -> Any:
        observations, rewards, terminations, truncations, game_infos = self.game.step(self._actions)
        now, before = self._round, self._round["shown"]
        now["steps"] += 1
        now["observations"] |= deepcopy(observations)
        for agent in {*self._actions, *rewards}:
            now["scores"][agent] = now["scores"].get(agent, 0.0) + float(rewards.get(agent, 0))
        infos = [game_infos.get(agent, {}) | {PLAYED_IN: self._places[agent]} for agent in before]
        finals = [now["observations"][agent] for agent in before]
        present = [agent for agent in self.game.agents if not (terminations.get(agent) or truncations.get(agent))]
        if present:
            now["shown"] = self._seating(present)
            first_infos = [game_infos.get(agent, {}) for agent in now["shown"]]
        else:
            score = {"r": fmean(now["scores"].values()), "l": now["steps"], "t": round(time.time() - _STARTED, 6)}
            infos = [info | {"episode": score} for info in infos]
            first_infos = self._begin_game()
        dones = np.array([not present or old != new for old, new in zip(before, self._round["shown"], strict=True)])
        for place in np.flatnonzero(dones):
            agent = before[place]
            goes_on = agent in present or truncations.get(agent, False)
            infos[place][TIMEOUT] = bool(goes_on and not terminations.get(agent))
            infos[place]["terminal_observation"] = finals[place]
            self.reset_infos[place] = first_infos[place]
        return self._batch(), np.array([rewards.get(agent, 0) for agent in before], np.float32), dones, infos

    def state_dict(self) -> StateDict:
        """Return the game under way, for a snapshot. Raises a TypeError if the game cannot be saved."""
        return {"round": deepcopy(self._round), "game": dump_game(self.game)}

    def load_state_dict(self, state: StateDict) -> None:
        load_game(self.game, state["game"])
        self._round = deepcopy(state["round"])

    def close(self) -> None:
        self.game.close()

    def get_images(self) -> list[np.ndarray | None]:
        return [self.game.render()]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = self.render_mode if attr_name == "render_mode" else getattr(self.game, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self.game.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call a method of the game once, and give its result for each place."""
        result = getattr(self.game, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Claim a Monitor, as whole games are reported in the same way."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _begin_game(self, options: dict[str, Any] | None = None) -> list[Info]:
        """Reset the game, and return the info of each place."""
        observations, infos = self.game.reset(seed=int(self.np_random.integers(2**31)), options=options)
        if not self.game.agents:
            raise ValueError("The game has no agents after its reset. Begin it with at least one.")
        shown = self._seating(list(self.game.agents))
        self._round = _Round(shown=shown, observations=deepcopy(dict(observations)), scores={}, steps=0)
        return [infos.get(agent, {}) for agent in shown]

    def _seating(self, present: list[Hashable]) -> list[Hashable]:
        """Return the agent that each place shows: its own, or else one of those `present` in turn."""
        there = set(present)
        if strangers := there - self._places.keys():
            raise ValueError(f"The agent {strangers.pop()!r} has joined the game. List it in possible_agents.")
        return [agent if agent in there else present[place % len(present)] for agent, place in self._places.items()]

    def _batch(self) -> Any:
        rows = [self._round["observations"][agent] for agent in self._round["shown"]]
        blank: Any = create_empty_array(self.observation_space, self.num_envs)
        return concatenate(self.observation_space, rows, blank)
