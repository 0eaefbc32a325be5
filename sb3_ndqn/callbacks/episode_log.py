"""A CSV file with a row for each game of training."""

import time
from pathlib import Path

import numpy as np

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.vec_envs import warn_without_monitor
from sb3_ndqn.infos import eventful
from sb3_ndqn.learning.phases import PHASES
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.persistence.episode_file import EpisodeFile
from sb3_ndqn.persistence.hooks import RunHooks
from sb3_ndqn.transition import ACTOR_KEY


class EpisodeLog(RunHooks):
    """Writes each whole game's score, length, epsilon, mean max Q and action counts. See docs/formats.md."""

    model: NDQN

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = Path(path)
        self._file: EpisodeFile | None = None
        # For each actor's running games: the counts of actions, the sums of max Q, and how many steps those sums have.
        self._tallies: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def state_dict(self) -> StateDict:
        """Return the tallies of the running games."""
        return {"tallies": self._tallies}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on with the tallies of a snapshot."""
        self._tallies = state["tallies"]

    def _on_training_start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        warn_without_monitor(self.training_env, "EpisodeLog sees no games")
        # Of an earlier log, the rows that led up to this model stay.
        self._file = self._file or EpisodeFile(self.path, self._header(), self.model.num_timesteps)
        self._write([])
        self.on_episodes_restarted()

    def on_episodes_restarted(self) -> None:
        """Forget the games that were cut off."""
        self._tallies = {}

    def _on_step(self) -> bool:
        model, infos = self.model, self.locals["infos"]
        actor = infos[0].get(ACTOR_KEY, {"number": 0, "step": None})
        if actor["step"] == 0 or actor["number"] not in self._tallies:
            no_actions = np.zeros((model.n_envs, model.training_run.actions.count), np.int64)
            self._tallies[actor["number"]] = no_actions, np.zeros(model.n_envs), np.zeros(model.n_envs)
        counts, q_sums, q_steps = self._tallies[actor["number"]]
        actions = model.training_run.actions
        indices = actions.to_index(np.reshape(self.locals["buffer_actions"], (-1, *actions.index_shape)))
        counts[np.arange(model.n_envs)[:, None], actions.outputs_of(indices)] += 1
        if (max_q := model.training_run.player.max_q) is not None:
            q_sums += max_q
            q_steps += 1
        if rows := [self._finish(actor["number"], env, info) for env, info in eventful(infos) if "episode" in info]:
            self._write(rows)
        return True

    def _on_training_end(self) -> None:
        self._write([])

    def _finish(self, actor: int, env: int, info: Info) -> list[object]:
        """Make the row of a game that has ended, and clear its tallies."""
        model, episode = self.model, info["episode"]
        counts, q_sums, q_steps = self._tallies[actor]
        epsilon = 1.0 if model.num_timesteps <= model.training_run.warm_up else model.exploration_rate
        epsilon = info[ACTOR_KEY]["epsilon"] if ACTOR_KEY in info else epsilon
        max_q = q_sums[env] / q_steps[env] if q_steps[env] else None
        measures = [epsilon, max_q, model.training_run.metrics.last.get("train/loss")]
        row = [model.num_timesteps, f"{(time.time_ns() - model.start_time) / 1e9:.2f}"]
        row += [actor * model.n_envs + env, episode["r"], episode["l"]]
        row += ["" if value is None else f"{value:.6g}" for value in measures]
        row += [f"{model.training_run.clock.seconds.get(phase, 0):.2f}" for phase in PHASES] + counts[env].tolist()
        counts[env] = q_sums[env] = q_steps[env] = 0
        return row

    def _write(self, rows: list[list[object]]) -> None:
        if self._file is not None:
            self._file.add(rows)

    def _header(self) -> list[str]:
        names = self.model.training_run.actions.names(self.training_env)
        columns = ["step", "seconds", "env", "score", "length", "epsilon", "mean_max_q", "loss"]
        return columns + [f"{phase}_seconds" for phase in PHASES] + [f"action_{name}" for name in names]
