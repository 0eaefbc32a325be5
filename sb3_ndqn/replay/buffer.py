"""The replay buffer: a ring of transitions, behind SB3's interface."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.values import Flag, check
from sb3_ndqn.devices import upload
from sb3_ndqn.replay.checks import checked_step
from sb3_ndqn.replay.observations import StoredObservations
from sb3_ndqn.replay.returns import RewardShaping, Windows, discounted_returns, find_windows
from sb3_ndqn.replay.samplers import PrioritizedSampler, Sampler, checked_cells
from sb3_ndqn.replay.table import Columns, Table
from sb3_ndqn.spaces.actions import flat_actions
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Infos, Transition

_MAX_DEMONSTRATIONS = 10**8  # transitions
_COLUMNS: Columns = {
    "actions": ((1,), np.int64),
    "rewards": ((), np.float32),
    "dones": ((), np.float32),
    "timeouts": ((), np.float32),
    "ends": ((), bool),  # whether the env's next row belongs to another episode
}
_TURNS: Columns = {"passes": ((), bool)}


def _column(name: str) -> Any:
    return property(lambda self: self.table[name], doc=f"The {name} of the filled rows, as [row, env].")


class CompressedReplayBuffer(ReplayBuffer):
    """A lossless ring of one-step transitions, from which n-step returns are built when they are sampled.

    A row holds one step of each env, and a cell is `row * n_envs + env`.

    :param optimize_memory_usage: Has no effect
    :param keep_decoded: Whether each frame is also kept raw, which trades memory for speed
    :param notes: The further values that each transition keeps, such as its bonus. They start as zeros.
    :param assume_legal: Whether a model with action masks may learn from steps that have none
    """

    actions = _column("actions")
    rewards = _column("rewards")
    dones = _column("dones")
    timeouts = _column("timeouts")
    observations: Any = property(lambda self: self.stored_observations.read_all(self.size(), is_next=False))
    next_observations: Any = property(lambda self: self.stored_observations.read_all(self.size(), is_next=True))

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        downscale: int = 1,
        keep_decoded: bool = False,
        sampler: Sampler | None = None,
        notes: Columns | None = None,
        rng: np.random.Generator | None = None,
        assume_legal: bool = False,
    ) -> None:
        # ReplayBuffer's own constructor would allocate every row.
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma, self.shaping = n_steps, gamma, RewardShaping()
        self.downscale = downscale
        self._keep_decoded = check(Flag, "keep_decoded", keep_decoded)
        self.assume_legal = check(Flag, "assume_legal", assume_legal)
        self.sampler = sampler or Sampler()
        self.notes = notes or {}
        self._actions = flat_actions(action_space)
        self.masks = Masks(self._actions, observation_space)  # a model puts its own here, which knows the env
        self.rng = rng or np.random.default_rng(np.random.randint(2**31))
        self.gathered: list[np.ndarray] | None = None  # while it is a list, `gather` adds its cells to it
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.demonstrations: CompressedReplayBuffer | None = None
        self.written = 0  # cells, counted so that the next to be written is this modulo the capacity
        self._masked_rows = 0  # how many of the newest rows have action masks
        self._masked_before = 0  # that count before the latest write, whose masks are noted after it
        self.sampler.reset(self.buffer_size * self.n_envs)
        branches: Columns = {"actions": (shape, np.int16)} if (shape := self._actions.index_shape) else {}
        self.table = Table(self.buffer_size, self.n_envs, _COLUMNS | branches | self.notes)
        self.stored_observations = StoredObservations(
            self.observation_space, self.buffer_size, self.n_envs, self.downscale, self._keep_decoded
        )

    @property
    def newest_row(self) -> int:
        return (self.pos - 1) % self.buffer_size

    def add(self, obs: Observation, next_obs: Observation, action: Any, reward: Any, done: Any, infos: Infos) -> None:
        """Store one step of every env, with SB3's arguments. Masks under the key `action_mask` are kept with it.

        :raises ValueError: For a NaN, an action outside the space or a wrong shape, and for a model whose masks are
            not in its observations. Nothing is stored then.
        """
        n_envs, masks = self.n_envs, self.masks
        given = Transition(obs, action, reward, next_obs, done, infos)
        step = checked_step(given, self.observation_space, self._actions, n_envs)
        if masks.has_key and masks.source is None:
            next_masks = masks.in_observations(step.next_obs, n_envs)
            self._actions.require_legal(next_masks | step.dones[:, None])
            step = step._replace(masks=masks.in_observations(step.obs, n_envs), next_masks=next_masks)
        elif masks.apply and not self.assume_legal and not self.overrides("add"):  # training notes an override's masks
            raise _without_masks("these steps have none. Leave them out")
        self.store(step)

    def overrides(self, method: str) -> bool:
        """Tell whether a user has replaced this method, in a subclass or on the object."""
        return getattr(getattr(self, method), "__func__", None) is not _STOCK_METHODS[method]

    @property
    def is_resampled(self) -> bool:
        """Whether a user's own code chooses or changes the transitions of a sample."""
        return self.overrides("sample") or self.overrides("gather")

    def store(self, steps: Transition) -> None:
        """Store steps that have been checked. Their rows must fit between `pos` and the end of the ring."""
        row, n_envs, table = self.pos, self.n_envs, self.table
        count = len(steps.dones) // n_envs
        jumps = self.stored_observations.add(row, count, steps.obs, steps.next_obs)
        actions, dones = self._actions.from_index(steps.actions).reshape(len(steps.dones), -1), steps.dones
        timeouts = self.handle_timeout_termination and steps.timeouts
        table.write(row, count, actions=actions, rewards=steps.rewards, dones=dones, timeouts=timeouts, ends=dones)
        if self.notes:
            table.write(row, count, **dict.fromkeys(self.notes, 0))
        if jumps:  # a jump in the observations is an episode's end, even if no one reported it
            before = np.array(jumps) + (row - 1) * n_envs
            table["ends"].put(before if self.full else before[before >= 0], True)
        self._count_rows(count)
        if self.notes or steps.masks is not None or steps.passes is not None:
            self.annotate(steps)

    def flat_memory(self) -> tuple[np.ndarray, ...] | None:
        """Return the columns and then the observations, unfilled rows too, if those are all and are rows of floats."""
        if (flat := self.stored_observations.flat) is None or self.notes:
            return None
        return *self.table.memory.values(), *flat.memory.values()

    def store_by(self, write: Callable[..., bool], *step: object) -> bool:
        """Let a kernel write one row into the `flat_memory`, and return whether it did."""
        if (memory := self.flat_memory()) is None or self.overrides("add") or not write(*memory, self.pos, *step):
            return False
        if not self.full:
            self.table.rows = self.stored_observations.flat.rows = self.pos + 1  # type: ignore[union-attr]
        self._count_rows(1)
        return True

    def _count_rows(self, count: int) -> None:
        """Move on from rows that were written at `pos`."""
        row, n_envs = self.pos, self.n_envs
        if type(self.sampler) is not Sampler:
            self.sampler.add(np.arange(row * n_envs, (row + count) * n_envs))
        self.written += count * n_envs
        self.pos = (row + count) % self.buffer_size
        self.full |= self.pos == 0
        self._masked_before, self._masked_rows = self._masked_rows, 0

    def annotate(self, steps: Transition) -> None:
        """Write the notes and the masks of the steps that were stored last."""
        count = len(steps.dones) // self.n_envs
        row = (self.pos - count) % self.buffer_size
        notes = {"bonuses": steps.bonuses, "left_out": steps.left_out, "states": steps.states, "passes": steps.passes}
        if steps.passes is not None:
            self._keep(_TURNS)
        if steps.masks is not None and steps.next_masks is not None:
            self._keep_masks()
            # A next mask that is all false is unknown, or leaves no action. No value is backed up from that state.
            is_last = (steps.dones & ~steps.timeouts) | ~self._actions.any_legal(steps.next_masks)
            if is_last.any():
                for name, value in {"dones": 1, "ends": True, "timeouts": 0}.items():
                    self.table[name][row : row + count][is_last.reshape(count, -1)] = value
            notes["illegal"] = np.packbits(~steps.masks, axis=1)
            # The learners need a best action even where its value counts for 0.
            notes["next_illegal"] = np.packbits(~(steps.next_masks | is_last[:, None]), axis=1)
            self._masked_rows = self._masked_before + count
        self.table.write(row, count, **{name: note for name, note in notes.items() if note is not None})

    def end_episodes(self) -> None:
        """Note that the envs were reset, so that no return runs from the newest row into the next."""
        if self.size():
            self.table["ends"][self.newest_row] = True

    def for_demonstrations(self) -> "CompressedReplayBuffer":
        """Return the buffer of one env whose steps are never overwritten. It is made at the first call."""
        if self.demonstrations is None:
            self.demonstrations = CompressedReplayBuffer(
                _MAX_DEMONSTRATIONS,
                self.observation_space,
                self.action_space,
                self.device,
                handle_timeout_termination=self.handle_timeout_termination,
                downscale=self.downscale,
                rng=np.random.default_rng(0),  # it is drawn from with ours
                assume_legal=True,  # our own `require_masks` looks at its steps too
            )
            self.demonstrations.masks = self.masks
            self.set_returns(self.n_steps, self.gamma, self.shaping)
        return self.demonstrations

    def set_returns(self, n_steps: int, gamma: float, shaping: RewardShaping) -> None:
        """Set how samples sum the stored rewards, for the demonstrations too."""
        for part in self._parts():
            part.n_steps, part.gamma, part.shaping = n_steps, gamma, shaping

    @property
    def has_masks(self) -> bool:
        """Whether the buffer holds steps, and action masks for all of them."""
        return any(part.size() and "illegal" in part.notes for part in self._parts()) and not self._lacks_masks()

    def require_masks(self) -> None:
        """Raise if a stored step has no action masks. Learning from it would count every action as legal."""
        if self._lacks_masks() and not self.assume_legal:
            raise _without_masks("steps in its replay have none. Empty it with `model.replay_buffer.reset()`")

    def choose(self, count: int) -> np.ndarray:
        """Return the sampler's choice of cells."""
        if (filled := self.size() * self.n_envs) == 0:
            raise ValueError("The replay buffer is empty. Call `learn` or `load_replay_buffer` before sampling.")
        cells = self.sampler.draw(self.rng, filled, count)
        return cells if type(self.sampler) in (Sampler, PrioritizedSampler) else checked_cells(cells, filled, count)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        return self.gather(*np.divmod(self.choose(batch_size), self.n_envs), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        return self.gather(batch_inds, self.rng.integers(self.n_envs, size=len(batch_inds)), env)

    def gather(self, rows: np.ndarray, envs: np.ndarray, env: VecNormalize | None = None, planar: bool = False) -> Any:
        """Return the n-step transitions that start at these rows and envs, as SB3's named tuple."""
        if self.gathered is not None:
            self.gathered.append(rows * self.n_envs + envs)
        table, windows = self.table, self.windows(rows, envs)
        last_rows = windows.last_rows
        rewards = self._normalize_reward(table["rewards"][windows.rows, envs[:, None]], env)
        if "bonuses" in self.notes:
            rewards = rewards + table["bonuses"][windows.rows, envs[:, None]]
        passes = table["passes"][windows.rows, envs[:, None]] if "passes" in self.notes else None
        returns, discounts = discounted_returns(self.shaping(rewards), windows.lengths, self.gamma, passes)
        dones = table["dones"][last_rows, envs] * (1 - table["timeouts"][last_rows, envs])
        obs, next_obs = self.read(rows, last_rows, envs, planar, env)
        columns = (column[:, None].astype(np.float32) for column in (dones, returns, discounts))
        samples = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return samples._make(map(self.to_device, (obs, table["actions"][rows, envs], next_obs, *columns)))

    def windows(self, rows: np.ndarray, envs: np.ndarray) -> Windows:
        return find_windows(rows, envs, self.table["ends"], self.newest_row, self.n_steps)

    def read(
        self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, planar: bool, env: VecNormalize | None = None
    ) -> tuple[Observation, Observation]:
        """Return the observations of `rows` and the next observations of `next_rows`, normalised as `env` does."""
        obs, next_obs = self.stored_observations.read(rows, next_rows, envs, planar)
        if env is not None and env.norm_obs and env.observation_space == self.observation_space:
            return env.normalize_obs(obs), env.normalize_obs(next_obs)
        return obs, next_obs

    def columns(self) -> list[np.ndarray]:
        """Return all that returns are built from, if there are no notes."""
        return [self.table[name] for name in ("ends", "rewards", "dones", "timeouts", "actions")]

    def to_device(self, data: Observation) -> Any:
        if isinstance(data, dict):
            return {key: upload(array, self.device) for key, array in data.items()}
        return upload(data, self.device)

    def state_dict(self) -> StateDict:
        """Return the contents by reference, so write them out before the next `add`."""
        return self.stored_observations.state_dict() | {
            "rows": self.buffer_size,
            "pos": self.pos,
            "full": self.full,
            "written": self.written,
            "rng": self.rng.bit_generator.state,
            "table": self.table.state_dict(),
            "masked_rows": min(self._masked_rows, self.size()),
            "sampler": type(self.sampler).__name__,
            "priorities": self.sampler.state_dict(),
            "demonstrations": None if self.demonstrations is None else self.demonstrations.state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.buffer_size = state["rows"]
        self.reset()
        self.pos, self.full = state["pos"], state["full"]
        self.written, self._masked_rows = state["written"], state["masked_rows"]
        self.rng.bit_generator.state = state["rng"]
        if "illegal" in state["table"]:  # logged data may have brought masks that the env does not have
            self._keep_masks()
        if "passes" in state["table"]:
            self._keep(_TURNS)
        self.table.load_state_dict(state["table"])
        self.stored_observations.load_state_dict(state)
        if state["demonstrations"] is not None:
            self.for_demonstrations().load_state_dict(state["demonstrations"])
        if filled := self.size() * self.n_envs:
            self.sampler.add(np.roll(np.arange(filled), -self.pos * self.n_envs))
        if state["priorities"] and state["sampler"] == type(self.sampler).__name__:
            self.sampler.load_state_dict(state["priorities"])
        if self.masks.apply and self._lacks_masks() and not self.assume_legal:
            raise _without_masks("steps in the saved replay have none. Go on without it")

    def _parts(self) -> list["CompressedReplayBuffer"]:
        return [self] if self.demonstrations is None else [self, self.demonstrations]

    def _lacks_masks(self) -> bool:
        return any(part._masked_rows < part.size() for part in self._parts())

    def _keep_masks(self) -> None:
        bits = ((self._actions.count + 7) // 8,), np.uint8
        self._keep({"illegal": bits, "next_illegal": bits})

    def _keep(self, notes: Columns) -> None:
        """Add the notes that are not kept yet."""
        if not notes.keys() <= self.notes.keys():
            self.notes = self.notes | notes
            self.table.add_columns(notes)


_STOCK_METHODS = {name: getattr(CompressedReplayBuffer, name) for name in ("add", "sample", "gather")}


def _without_masks(problem_and_remedy: str) -> ValueError:
    return ValueError(
        f"The model uses action masks, but {problem_and_remedy}, or give those steps to add_data with their "
        "action_masks. To learn from them as if every action had been legal, build or load the model with "
        'replay_buffer_kwargs={"assume_legal": True}.'
    )
