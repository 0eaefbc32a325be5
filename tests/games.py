"""Small PettingZoo games for the tests of self-play."""

from copy import deepcopy

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

PLAYERS = ["a", "b"]


class Game(AECEnv):
    def __init__(self, players=PLAYERS):
        self.possible_agents, self.metadata = list(players), {}
        self.observations, self.actions = spaces.Box(-100, 100, (1,), np.float32), spaces.Discrete(3)
        self.played = []  # (player, action), over all games

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), self.possible_agents[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.rng = np.random.default_rng(seed)


class Scripted(Game):
    """Moves of (player, reward to a, reward to b). Players see the count of moves, in an array that is reused."""

    def __init__(self, *moves, ending="terminations"):
        super().__init__()
        self.moves, self.ending, self.count = moves, ending, np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.count[0], self.agent_selection = 0, self.moves[0][0]

    def observe(self, agent):
        return self.count

    def step(self, action):
        self.played.append((self.agent_selection, action))
        self.rewards = dict(zip(self.agents, self.moves[int(self.count[0])][1:], strict=True))
        self.count += 1
        if self.count[0] == len(self.moves):
            setattr(self, self.ending, dict.fromkeys(self.agents, True))
        else:
            self.agent_selection = self.moves[int(self.count[0])][0]


class Nim(Game):
    """Take 1 to 3 from a heap of a random size. The last to take wins. `masks` is "observation", "infos" or None."""

    def __init__(self, masks="observation", limit=100):
        super().__init__()
        self.masks, self.limit = masks, limit
        if masks == "observation":
            self.observations = spaces.Dict(observation=self.observations, action_mask=spaces.MultiBinary(3))

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.heap, self.count = int(self.rng.integers(5, 10)), 0
        self._tell_masks()

    def observe(self, agent):
        heap = np.float32([self.heap])
        return {"observation": heap, "action_mask": self._mask(agent)} if self.masks == "observation" else heap

    def step(self, action):
        player = self.agent_selection
        assert self.masks is None or self._mask(player)[action]
        self.played.append((player, action))
        self.heap, self.count = max(self.heap - action - 1, 0), self.count + 1
        self.agent_selection = self.agents[1 - self.agents.index(player)]
        if self.heap == 0:
            self.rewards, self.terminations = {player: 1, self.agent_selection: -1}, dict.fromkeys(self.agents, True)
        self.truncations = dict.fromkeys(self.agents, self.count == self.limit)
        self._tell_masks()

    def _mask(self, agent):
        return np.int8([agent == self.agent_selection and action < self.heap for action in range(3)])

    def _tell_masks(self):
        if self.masks == "infos":
            self.infos = {agent: {"action_mask": self._mask(agent)} for agent in self.agents}


class SavedNim(Nim):
    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class TugOfWar(Game):
    """Both see where the rope is, and may move it either way. It is a's at 3, and b's at -3."""

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.place = 0

    def observe(self, agent):
        return np.float32([self.place])

    def step(self, action):
        self.place += action - 1
        self.agent_selection = self.agents[1 - self.agents.index(self.agent_selection)]
        if abs(self.place) == 3:
            self.rewards = {"a": self.place / 3, "b": -self.place / 3}
            self.terminations = dict.fromkeys(self.agents, True)


class Shifts(ParallelEnv):
    """Agent "a" works throughout, "b" leaves after step 2, and "c" comes after step 3. The game is cut at step 5.

    An agent sees its number and the time, and earns ten times its number plus its action.
    """

    metadata = {}  # noqa: RUF012
    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return self._observations(self.agents), self._infos(self.agents)

    def step(self, actions):
        assert sorted(actions) == self.agents
        assert all(self._infos(self.agents)[agent]["action_mask"][action] for agent, action in actions.items())
        self.time += 1
        seen = self.agents + ["c"] * (self.time == 3)
        rewards = {agent: 10 * "abc".index(agent) + action for agent, action in actions.items()}
        terminations = {agent: (agent, self.time) == ("b", 2) for agent in seen}
        truncations = dict.fromkeys(seen, self.time == 5)
        self.agents = [agent for agent in seen if not (terminations[agent] or truncations[agent])]
        return self._observations(seen), rewards, terminations, truncations, self._infos(seen)

    def state_dict(self):
        return deepcopy(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)

    def _observations(self, agents):
        return {agent: np.float32(["abc".index(agent), self.time]) for agent in agents}

    def _infos(self, agents):
        return {agent: {"action_mask": np.arange(4) != "abc".index(agent)} for agent in agents}
