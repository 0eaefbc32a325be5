"""The replay buffer: SB3's interface over growing, compressed storage."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import DTypeLike
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.config.values import Flag, check
from sb3_ndqn.devices import upload
from sb3_ndqn.overrides import is_stock
from sb3_ndqn.replay import added
from sb3_ndqn.replay.observations import FrameStore, is_worth_compressing, make_store
from sb3_ndqn.replay.rewards import RewardShaping
from sb3_ndqn.replay.rows import Rows
from sb3_ndqn.replay.samplers import PrioritizedSampler, Sampler, checked_cells
from sb3_ndqn.replay.table import Table
from sb3_ndqn.replay.windows import Windows, discounted_returns, find_windows
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.images import shrink, shrunk_space
from sb3_ndqn.spaces.masks import Masks, require_legal_action
from sb3_ndqn.spaces.observations import Observation, by_key, from_keys

Arrays = tuple[Observation, ...]  # the fields of SB3's samples
MASK_NOTES = ("illegal", "next_illegal")
MAX_DEMONSTRATIONS = 10**8  # transitions
_MAX_DECOMPRESSED_BYTES = 2 * 10**9


def mask_notes(actions: Actions) -> dict[str, tuple[tuple[int, ...], DTypeLike]]:
    """A bit for each action that was illegal, before and after a step."""
    return dict.fromkeys(MASK_NOTES, (((actions.count + 7) // 8,), np.uint8))


def _column(name: str) -> Any:
    return property(lambda self: self._table[name], doc=f"The {name} of the filled rows, as [row, env].")


class CompressedReplayBuffer(ReplayBuffer):
    """A lossless ring of one-step transitions, from which n-step returns are built when sampled.

    `n_steps`, `gamma` and `shaping` may change at any time. `optimize_memory_usage` is accepted and has no effect.
    `keep_decoded` also keeps each frame raw, which trades memory for speed.
    `assume_legal` lets a model with action masks learn from steps that have none, as if every action had been legal.
    """

    actions = _column("actions")
    rewards = _column("rewards")
    dones = _column("dones")
    timeouts = _column("timeouts")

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
        shaping: RewardShaping | None = None,
        notes: dict[str, tuple[tuple[int, ...], DTypeLike]] | None = None,
        rng: np.random.Generator | None = None,
        assume_legal: bool = False,
    ) -> None:
        """`notes` has the shape and type of each further value that a transition keeps. They start as zeros."""
        # ReplayBuffer's own constructor would allocate every row.
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma
        self.downscale = downscale
        self._keep_decoded = check(Flag, "keep_decoded", keep_decoded)
        self.assume_legal = check(Flag, "assume_legal", assume_legal)
        self.sampler = sampler or Sampler()
        self.shaping = shaping or RewardShaping()
        self._notes = notes or {}
        self._actions = Actions(action_space)
        self.masks = Masks(self._actions, observation_space)  # a model puts its own here, which knows the env
        self.rng = rng or np.random.default_rng(np.random.randint(2**31))
        self._traced: list[np.ndarray] | None = None
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.demonstrations: CompressedReplayBuffer | None = None
        self.written = 0  # cells, counted so that the next to be written is this modulo the capacity
        self._masked_rows = 0  # how many of the newest rows have action masks
        self._masked_before = 0  # that count before the latest write, whose masks are noted after it
        self.sampler.reset(self.buffer_size * self.n_envs)
        self._table = Table(
            self.buffer_size,
            self.n_envs,
            actions=((1,), np.int64),
            rewards=((), np.float32),
            dones=((), np.float32),
            timeouts=((), np.float32),
            ends=((), bool),
            **self._notes,
        )
        self._make_stores([key for key, space in self._stored_spaces().items() if is_worth_compressing(space)])

    def add(
        self,
        obs: Observation,
        next_obs: Observation,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[Info],
    ) -> None:
        """Store one step of every env, with SB3's arguments. Masks under the key `action_mask` are kept with it.

        :raises ValueError: For a NaN, an action outside the space or a wrong shape, and for a model whose masks are
            not in its observations. Nothing is stored then.
        """
        space, n_envs = self.observation_space, self.n_envs
        obs = added.checked_observations("obs", obs, space, n_envs)
        next_obs = added.checked_observations("next_obs", next_obs, space, n_envs)
        action, reward = added.checked_actions(action, self._actions, n_envs), added.checked_rewards(reward, n_envs)
        dones, timeouts = added.checked_dones(done, n_envs), added.checked_timeouts(infos, n_envs)
        masks = None
        if self.masks.has_key and not self.masks.has_method:
            masks = self.masks.in_observations(obs, n_envs), self.masks.in_observations(next_obs, n_envs)
            require_legal_action(masks[1] | dones[:, None])
            self.keep_notes(mask_notes(self._actions))
        elif self.masks.apply and not self.assume_legal and is_stock(self, STOCK_ADD):
            # Training calls an override of `add`, and then notes the masks itself.
            raise _without_masks("these steps have none. Leave them out")
        self.add_unchecked(obs, next_obs, action, reward, dones, [{"TimeLimit.truncated": each} for each in timeouts])
        if masks is not None:
            self.annotate_masks(*masks, dones, timeouts)

    def add_unchecked(
        self,
        obs: Observation,
        next_obs: Observation,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[Info],
    ) -> None:
        """For the steps of training, which were checked as the env gave them."""
        table, before, after = self._table, by_key(obs), by_key(next_obs)
        for key, store in self._stores.items():
            jumps = store.write(self.pos, self._to_stored(before[key]), self._to_stored(after[key]))
            if jumps and table.rows:  # a jump in the observations is an episode's end, even if no one reported it
                table["ends"][self.pos - 1, jumps] = True
        timeouts = [self.handle_timeout_termination and info.get("TimeLimit.truncated", False) for info in infos]
        actions = np.asarray(action).reshape(-1, 1)
        table.write(self.pos, actions=actions, rewards=reward, dones=done, timeouts=timeouts, ends=done)
        if self._notes:
            table.write(self.pos, **dict.fromkeys(self._notes, 0))
        self._advance(1)

    def add_rows(self, rows: Rows, **notes: np.ndarray) -> None:
        """Store checked steps at once, as [step, env, ...]. They must fit between `pos` and the end of the ring."""
        table, where = self._table, slice(self.pos, self.pos + rows.size)
        jumps = np.zeros(rows.dones.shape, bool)
        for key, store in self._stores.items():
            jumps |= store.write_rows(where, self._to_stored(rows.obs[key]), self._to_stored(rows.next_obs[key]))
        if table.rows:
            table["ends"][self.pos - 1] |= jumps[0]
        ends = rows.dones.copy()
        ends[:-1] |= jumps[1:]
        timeouts = rows.timeouts & self.handle_timeout_termination
        actions = self._actions.from_index(rows.actions)[..., None]
        table.write_rows(where, actions=actions, rewards=rows.rewards, dones=rows.dones, timeouts=timeouts, ends=ends)
        table.write_rows(where, **dict.fromkeys(self._notes, 0) | notes)
        self._advance(rows.size)
        if rows.masks is not None and rows.next_masks is not None:
            self._write_masks(where, rows.masks, rows.next_masks, rows.dones & ~rows.timeouts)

    def for_demonstrations(self) -> "CompressedReplayBuffer":
        """The part of the replay that is never overwritten. It has one env."""
        if self.demonstrations is None:
            self.demonstrations = CompressedReplayBuffer(
                MAX_DEMONSTRATIONS,
                self.observation_space,
                self.action_space,
                self.device,
                handle_timeout_termination=self.handle_timeout_termination,
                downscale=self.downscale,
                notes=mask_notes(self._actions) if self.masks.apply else None,
                rng=np.random.default_rng(0),  # it is drawn from with ours
                assume_legal=True,  # our own `require_masks` looks at its steps too
            )
            self.demonstrations.masks = self.masks
        return self.demonstrations

    def keep_notes(self, notes: dict[str, tuple[tuple[int, ...], DTypeLike]]) -> None:
        self._notes = self._notes | notes
        for name, (shape, dtype) in notes.items():
            self._table.add_column(name, shape, dtype)

    def annotate(self, **notes: np.ndarray) -> None:
        """Set notes of the newest row."""
        self._table.write((self.pos - 1) % self.buffer_size, **notes)

    def annotate_masks(
        self, masks: np.ndarray, next_masks: np.ndarray, dones: np.ndarray, timeouts: np.ndarray
    ) -> None:
        """Note which actions were legal before and after the newest row.

        A next mask that is all false is unknown, or leaves no action. No value is backed up from that state.
        """
        self._write_masks(self.pos - 1, masks, next_masks, dones & ~timeouts)

    @property
    def has_masks(self) -> bool:
        """Whether it keeps action masks, and has them for every step."""
        parts = [self] if self.demonstrations is None else [self, self.demonstrations]
        return any(part.size() and MASK_NOTES[0] in part._notes for part in parts) and not self._lacks_masks()

    def require_masks(self) -> None:
        """Raise if a stored step has no action masks. Learning from it would count every action as legal."""
        if self._lacks_masks() and not self.assume_legal:
            raise _without_masks("steps in its replay have none. Empty it with `model.replay_buffer.reset()`")

    def notes(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """Those of the n-step transitions that start at the cells. One named next_* is from the last step."""
        if not self._notes.keys() - {"bonuses", "states"}:  # which reach a sample in other ways
            return {}
        rows, envs = np.divmod(cells, self.n_envs)
        last_rows = self._windows(rows, envs).last_rows
        return {name: self._table[name][last_rows if name.startswith("next_") else rows, envs] for name in self._notes}

    def note(self, name: str, cells: np.ndarray) -> np.ndarray:
        return self._table.at(name, *np.divmod(cells, self.n_envs))

    def stops(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Whether the row after each of these is of another episode, or is not there yet."""
        return self._table["ends"][rows, envs] | (rows == (self.pos - 1) % self.buffer_size)

    @contextmanager
    def tracing(self) -> Iterator[list[np.ndarray]]:
        """Yields a list that gets the cells of each call of `gather`."""
        self._traced = []
        try:
            yield self._traced
        finally:
            self._traced = None

    def end_episodes(self) -> None:
        """Note that the envs were reset, so that no return runs from the newest row into the next."""
        if self._table.rows:
            self._table["ends"][self.pos - 1] = True

    def choose(self, count: int) -> np.ndarray:
        """The sampler's choice of cells."""
        if (filled := self.size() * self.n_envs) == 0:
            raise ValueError("The replay buffer is empty. Call `learn` or `load_replay_buffer` before sampling.")
        cells = self.sampler.draw(self.rng, filled, count)
        return cells if type(self.sampler) in (Sampler, PrioritizedSampler) else checked_cells(cells, filled, count)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        return self.gather(*np.divmod(self.choose(batch_size), self.n_envs), env)

    def gather(self, rows: np.ndarray, envs: np.ndarray, env: VecNormalize | None = None) -> Any:
        """The n-step transitions that start at the given cells, as SB3's named tuple."""
        if self._traced is not None:
            self._traced.append(rows * self.n_envs + envs)
        return self.as_tensors(self.gather_arrays(rows, envs, env))

    def gather_arrays(
        self, rows: np.ndarray, envs: np.ndarray, env: VecNormalize | None, planar: bool = False
    ) -> Arrays:
        """The same in NumPy. `planar` leaves each channel of an image in one piece."""
        table, windows = self._table, self._windows(rows, envs)
        last_rows = windows.last_rows
        rewards = self._normalize_reward(table["rewards"][windows.rows, envs[:, None]], env)
        if "bonuses" in self._notes:
            rewards = rewards + table["bonuses"][windows.rows, envs[:, None]]
        returns, discounts = discounted_returns(self.shaping(rewards), windows.lengths, self.gamma)
        dones = table["dones"][last_rows, envs] * (1 - table["timeouts"][last_rows, envs])
        obs, next_obs = self.normalized(self.read(rows, last_rows, envs, planar), env)
        columns = (column[:, None].astype(np.float32) for column in (dones, returns, discounts))
        return obs, table["actions"][rows, envs], next_obs, *columns

    def read(
        self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, planar: bool
    ) -> tuple[Observation, Observation]:
        """The observations of `rows`, and the next observations of `next_rows`, as they are stored."""
        obs, next_obs = {}, {}
        for key, store in self._stores.items():
            obs[key], next_obs[key] = store.read(rows, next_rows, envs, planar)
        return from_keys(obs), from_keys(next_obs)

    def normalized(
        self, pair: tuple[Observation, Observation], env: VecNormalize | None
    ) -> tuple[Observation, Observation]:
        if env is not None and env.norm_obs and env.observation_space == self.observation_space:
            return env.normalize_obs(pair[0]), env.normalize_obs(pair[1])
        return pair

    def columns(self) -> list[np.ndarray]:
        """All that returns are built from, unless there are notes."""
        return [self._table[name] for name in ("ends", "rewards", "dones", "timeouts", "actions")]

    @property
    def has_notes(self) -> bool:
        return bool(self._notes)

    def as_tensors(self, arrays: Arrays) -> Any:
        samples = DictReplayBufferSamples if isinstance(arrays[0], dict) else ReplayBufferSamples
        return samples._make(map(self._to_device, arrays))

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        return self.gather(batch_inds, self.rng.integers(self.n_envs, size=len(batch_inds)), env)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A decompressed, read-only copy of the filled rows, as [row, env, ...]."""
        return self._read_all(side=0)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """As `observations`, one step later."""
        return self._read_all(side=1)

    def state_dict(self) -> StateDict:
        """The contents, by reference: write them out before the next `add`."""
        return {
            "rows": self.buffer_size,
            "pos": self.pos,
            "full": self.full,
            "written": self.written,
            "rng": self.rng.bit_generator.state,
            "table": self._table.state_dict(),
            "masked_rows": min(self._masked_rows, self.size()),
            "compressed": [key for key, store in self._stores.items() if isinstance(store, FrameStore)],
            "stores": {key: store.state_dict() for key, store in self._stores.items()},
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
        if MASK_NOTES[0] in state["table"]:  # logged data may have brought masks that the env does not have
            self.keep_notes(mask_notes(self._actions))
        self._table.load_state_dict(state["table"])
        self._make_stores(state["compressed"])
        for key, store in self._stores.items():
            store.load_state_dict(state["stores"][key])
        if state["demonstrations"] is not None:
            self.for_demonstrations().load_state_dict(state["demonstrations"])
        if filled := self.size() * self.n_envs:
            self.sampler.add(np.roll(np.arange(filled), -self.pos * self.n_envs))
        if state["priorities"] and state["sampler"] == type(self.sampler).__name__:
            self.sampler.load_state_dict(state["priorities"])
        if self.masks.apply and self._lacks_masks() and not self.assume_legal:
            raise _without_masks("steps in the saved replay have none. Go on without it")

    def _lacks_masks(self) -> bool:
        shown = self.demonstrations
        return self._masked_rows < self.size() or (shown is not None and shown._lacks_masks())

    def _stored_spaces(self) -> dict[str, Any]:
        return by_key(shrunk_space(self.observation_space, self.downscale))

    def _make_stores(self, compressed: list[str]) -> None:
        self._stores = {
            key: make_store(space, key in compressed, self.buffer_size, self.n_envs, self._keep_decoded)
            for key, space in self._stored_spaces().items()
        }

    def _advance(self, rows: int) -> None:
        self._masked_before, self._masked_rows = self._masked_rows, 0
        if type(self.sampler) is not Sampler:
            self.sampler.add(np.arange(self.pos * self.n_envs, (self.pos + rows) * self.n_envs))
        self.written += rows * self.n_envs
        self.pos = (self.pos + rows) % self.buffer_size
        self.full |= self.pos == 0

    def _write_masks(
        self, where: int | slice, masks: np.ndarray, next_masks: np.ndarray, terminated: np.ndarray
    ) -> None:
        table, is_terminal = self._table, terminated | ~next_masks.any(axis=-1)
        if is_terminal.any():
            for name, value in {"dones": 1, "ends": True, "timeouts": 0}.items():
                table[name][where][is_terminal] = value
        legal = next_masks | is_terminal[..., None]  # the learners need a best action even where its value counts for 0
        self._masked_rows = self._masked_before + (where.stop - where.start if isinstance(where, slice) else 1)
        table["illegal"][where] = np.packbits(~masks, axis=-1)
        table["next_illegal"][where] = np.packbits(~legal, axis=-1)

    def _windows(self, rows: np.ndarray, envs: np.ndarray) -> Windows:
        return find_windows(rows, envs, self._table["ends"], (self.pos - 1) % self.buffer_size, self.n_steps)

    def _to_stored(self, obs: np.ndarray) -> np.ndarray:
        obs = np.asarray(obs)
        return obs if self.downscale == 1 else shrink(obs.reshape(-1, *self.obs_shape), self.downscale)

    def _read_all(self, side: int) -> Observation:
        parts = self._stored_spaces().values()
        size = self.size() * self.n_envs * sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
        if size > _MAX_DECOMPRESSED_BYTES:
            raise MemoryError(f"All observations would take {size / 1e9:.0f} GB. Read some with `gather(rows, envs)`.")
        rows, envs = np.divmod(np.arange(self.size() * self.n_envs), self.n_envs)
        arrays = {
            key: array.reshape(self.size(), self.n_envs, *array.shape[1:])
            for key, array in by_key(self.read(rows, rows, envs, planar=False)[side]).items()
        }
        for array in arrays.values():
            array.flags.writeable = False
        return from_keys(arrays)

    def _to_device(self, data: Observation) -> Any:
        if isinstance(data, dict):
            return {key: self._to_device(array) for key, array in data.items()}
        return upload(data, self.device)


STOCK_ADD = {"add": CompressedReplayBuffer.add}


def _without_masks(problem_and_remedy: str) -> ValueError:
    return ValueError(
        f"The model uses action masks, but {problem_and_remedy}, or give those steps to add_data with their "
        "action_masks. To learn from them as if every action had been legal, build or load the model with "
        'replay_buffer_kwargs={"assume_legal": True}.'
    )
