"""The driver of `act` and `observe`: the steps of `learn`, taken as the user's own loop calls for them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.config.values import StepBudget, Whole, check
from sb3_ndqn.envs.adapters.spaces_only import SpacesOnly, is_spaces_only
from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.persistence.hooks import hooks_in
from sb3_ndqn.run.attributes import Model
from sb3_ndqn.run.online import SetUp
from sb3_ndqn.run.play import Choice
from sb3_ndqn.run.reported import ReportedSource, read_flag, read_reward
from sb3_ndqn.run.rollout import Rollout, Stepper
from sb3_ndqn.run.run import Run
from sb3_ndqn.spaces.observations import Observation

DEFAULT_STEPS = 50_000
DEFAULT_LOG_INTERVAL = 4


def make_plan(total_timesteps: object, log_interval: object) -> dict[str, int]:
    """Check the arguments of `from_spaces` that a zip keeps, so that a loaded model goes on with its run."""
    if (steps := check(StepBudget, "total_timesteps", total_timesteps)) == 0:
        raise ValueError("total_timesteps must be at least 1: it is the length of the schedules.")
    return {"total_timesteps": steps, "log_interval": check(Whole, "log_interval", log_interval or 0)}


def hand_over_to_learn(run: Run) -> None:
    """End the user's loop, if there is one, as `learn` is to play an env."""
    if run.env is None or is_spaces_only(run.env):
        raise RuntimeError(
            "This model has no env for learn to play. Train it with act and observe, or give it an env with set_env."
        )
    if run.own_loop is not None:
        run.own_loop.close("learn has taken over")
        run.own_loop = None


def keep_resumed_run(run: Run, method: str) -> None:
    """Refuse a call by which a program that sets its model up at each start would undo the run that it has resumed."""
    loop = run.own_loop
    if loop is not None and loop.has_begun and not (loop.has_acted or loop.is_busy):
        raise RuntimeError(
            f"This model was just restored from a snapshot, and {method} would throw that away. Call it only "
            "`if not snapshots.has_resumed`, where snapshots is your SnapshotCallback."
        )


def undisturbed(run: Run) -> AbstractContextManager[None]:
    """Keep a signal from taking a snapshot of an open loop while the block changes the model."""
    return nullcontext() if run.own_loop is None or run.own_loop.is_busy else run.own_loop.busy()


class OwnLoop:
    """A run that begins at the first `act`. A call whose arguments are refused changes nothing.

    :param set_up: Sets the model up as for `learn`
    :param stepper: Returns the verbs for a rollout
    """

    def __init__(
        self, model: Model, set_up: SetUp, stepper: Callable[[], Stepper], callback: MaybeCallback = None
    ) -> None:
        self._model = model
        self._set_up = set_up
        self._stepper = stepper
        self._given_callback = callback
        self._run = run = model.training_run
        self.source = ReportedSource(_spaces_only(model), run)
        # A model that `learn` trained goes on along the schedules of that run.
        plan = run.budget.own_loop or make_plan(run.progress.call.end or DEFAULT_STEPS, DEFAULT_LOG_INTERVAL)
        self._plan = run.budget.own_loop = plan
        self._callback: BaseCallback = ConvertCallback(None)
        self._updating = ExitStack()  # holds the learner's threads, from a rollout's start to the run's end
        self._rollout: Rollout | None = None
        self._choice: Choice | None = None  # whose outcome has not been reported
        self._unstored: tuple[Choice, Outcome] | None = None  # a step that waits for the mask of its next state
        self._when_idle: Callable[[], None] | None = None
        self._warned: set[str] = set()
        self._closed_as: str | None = None
        self.has_begun = self.has_acted = self.is_busy = False
        self._may_drop_choice = self._is_updating = self._has_ended = self._was_stopped = False
        run.own_loop = self

    def act(self, observation: object, action_masks: ArrayLike | None) -> Any:
        run, source = self._run, self.source
        self._require_open()
        if self._choice is not None and not self._may_drop_choice:
            self._may_drop_choice = True
            raise RuntimeError(
                "act was called twice without observe. Report the last action's outcome with observe. If that is "
                "lost, call act once more, which drops the action. To act without learning, use predict."
            )
        obs = source.read_obs(observation, "obs")
        if (legal := source.read_mask(obs, action_masks)) is not None:
            self._run.actions.require_legal(legal)
        elif run.masks.source is not None:
            raise run.masks.none_given()
        with self.busy():
            if action_masks is not None:
                run.expect_masks()
            if not self.has_begun:
                self._begin_run()
            run.clock.lap("env")
            if self._unstored is not None:
                if source.stands_at(obs):
                    source.next_legal = legal
                self._store()
            rollout = self._rollout or self._begin_rollout()
            self._move_to(obs)
            source.legal = legal
            self._choice = rollout.act(run.warm_up)
            self._may_drop_choice = False
            self.has_acted = True
        action = self._choice.actions[0]
        return int(action) if isinstance(run.actions.space, spaces.Discrete) else deepcopy(action)

    def observe(
        self,
        observation: object,
        reward: object,
        terminated: object,
        truncated: object,
        action_masks: ArrayLike | None,
        action: object,
    ) -> bool:
        run, source, rollout = self._run, self.source, self._rollout
        self._require_open()
        if self._choice is None or rollout is None:
            raise RuntimeError("observe reports the outcome of an action, and none is waiting. Call act first.")
        self._may_drop_choice = True  # if this outcome is refused, the user may have no better one
        obs = source.read_obs(observation, "next_obs")
        paid = read_reward(reward)
        is_terminal = read_flag(terminated, "terminated")
        is_cut = read_flag(truncated, "truncated")
        legal = source.read_mask(obs, action_masks)
        if legal is not None and not (is_terminal or is_cut):
            self._run.actions.require_legal(legal)
        choice = self._choice if action is None else source.read_action(action)
        lacks_mask = run.masks.source is not None and action_masks is None
        if lacks_mask and legal is None:
            legal = self._unknown_mask(is_cut and not is_terminal)
        with self.busy():
            self._choice = None
            source.next_legal = legal
            outcome = source.report(obs, paid, is_terminal, is_cut)
            self._unstored = choice, outcome
            run.clock.lap("env")
            if self._has_ended:  # the schedules stay at their ends
                run.progress.call.end = max(run.progress.call.end, run.progress.steps + 1)
            rollout.show(choice, outcome, source.env, run.replay_buffer)
            # The next `act` brings the mask, but none can be counted on once the run is over.
            if not (lacks_mask and source.is_in_episode) or rollout.was_stopped or self._is_at_end(rollout):
                self._store()
        return not self._has_ended

    # For snapshots

    @property
    def is_between_steps(self) -> bool:
        """Whether every action has had its outcome, and every outcome is stored."""
        return self._choice is None and self._unstored is None

    @property
    def rollout_so_far(self) -> tuple[int, int] | None:
        """The steps and episodes of the rollout that is under way, if one is."""
        rollout = self._rollout
        return self._run.progress.unfinished_rollout if rollout is None else (rollout.steps, rollout.episodes)

    def take_up_earlier_run(self) -> None:
        """Go on at once with a run that has a snapshot, so that the model is the trained one before any `act`."""
        if any(hooks.has_earlier_run for hooks in hooks_in(self._given_callback)):
            with self.busy():
                self._begin_run()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Hold back the jobs of `when_idle` until the end of the block."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False
            job, self._when_idle = self._when_idle, None
            if job is not None:
                job()

    def when_idle(self, job: Callable[[], None]) -> None:
        """Run `job` where the model is whole: now, or at the end of the `act` or `observe` that is running."""
        if self.is_busy:
            self._when_idle = job
        else:
            job()

    def close(self, reason: str) -> None:
        """End the run from outside. The next `act` or `observe` raises, with the reason."""
        self._closed_as = reason
        self._release()

    # The run, in the order of `learn`

    def _begin_run(self) -> None:
        step, total = self._run.progress.steps, self._plan["total_timesteps"]
        with ExitStack() as undo:
            undo.callback(self._release)
            self._begin_updating()
            end, callback = self._set_up(max(total - step, 0), self._given_callback, step == 0, "NDQN")
            callback.on_training_start({"self": self._model, "total_timesteps": end, "callback": callback}, {})
            undo.pop_all()
        self._callback = callback
        self.has_begun = True
        self._has_ended = self._run.progress.steps >= total

    def _begin_updating(self) -> None:
        if not self._is_updating:
            self._updating.enter_context(self._run.learner.running())
            self._is_updating = True

    def _begin_rollout(self) -> Rollout:
        self._begin_updating()
        is_under_way = self._run.progress.unfinished_rollout is not None
        length = self._run.config.train_freq
        self._rollout = Rollout(self._model, self._stepper(), self._callback, length, self._plan["log_interval"])
        self._rollout.was_stopped = self._was_stopped
        if is_under_way:
            for hooks in hooks_in(self._callback):
                hooks.on_run_resumed()
        else:
            self._callback.on_rollout_start()
        self._run.clock.lap("callbacks")
        return self._rollout

    def _move_to(self, obs: Observation) -> None:
        if self.source.stands_at(obs):
            return
        if self.source.is_in_episode:
            if self.has_acted and self._choice is None:
                self._warn_once(
                    "act got another observation than the last next_obs, so a new episode begins, and the old one's "
                    "score is not logged. If you cut an episode short, pass truncated=True at its last step."
                )
            self._run.restart_episodes()
            for hooks in hooks_in(self._callback):
                hooks.on_episodes_restarted()
        self.source.begin_episode(obs)
        self._run.progress.obs = obs

    def _store(self) -> None:
        run, rollout = self._run, cast(Rollout, self._rollout)
        (choice, outcome), self._unstored = cast(tuple[Choice, Outcome], self._unstored), None
        rollout.store(choice, outcome, run.replay_buffer)
        if rollout.was_stopped:
            self._stop()
        elif rollout.is_whole:
            self._rollout = None
            self._callback.on_rollout_end()
            run.clock.lap("callbacks")
            run.update_if_due(rollout.steps, self._model.train)
            if self._is_at_end(rollout):
                self._end_run()
            else:
                self._begin_rollout()

    def _is_at_end(self, rollout: Rollout) -> bool:
        """As in `learn`, the last rollout is a whole one."""
        return self._run.progress.steps >= self._plan["total_timesteps"] and rollout.is_whole and not self._has_ended

    def _end_run(self) -> None:
        self._has_ended = True
        self._is_updating = False
        self._run.wait()
        with self._updating:
            self._callback.on_training_end()
        self._run.learner.log_metrics()

    def _stop(self) -> None:
        """A callback has ended training. The user's loop may go on, but no update or callback does."""
        if self._was_stopped:
            return
        self._was_stopped = True
        if not self._has_ended:
            self._end_run()
        self._release()
        self._callback = ConvertCallback(None)
        self._callback.init_callback(self._model)  # type: ignore[arg-type]
        self._rollout = None

    def _release(self) -> None:
        """Give back what the run holds: threads, locks and signal handlers."""
        self._is_updating = False
        with self._run.progress.online.cleanup:
            self._updating.close()

    def _require_open(self) -> None:
        if self._closed_as is not None:
            raise RuntimeError(f"{self._closed_as}, so this loop has ended. The model can still predict and save.")

    def _unknown_mask(self, is_at_time_limit: bool) -> np.ndarray:
        """Return a mask that allows nothing, so that no value is backed up from its state."""
        if is_at_time_limit:
            self._warn_once(
                "The action mask at a time limit is unknown, so no value is backed up from that state. "
                "Pass it to observe as action_masks."
            )
        return np.zeros((1, self._run.actions.count), bool)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=5)


def _spaces_only(model: Model) -> VecEnv:
    """Return what the model has in place of an env. A loaded model gets it here."""
    run = model.training_run
    if run.env is None:
        if run.n_envs != 1:
            raise ValueError(f"This model was trained on {run.n_envs} envs. Load it with n_envs=1 for act.")
        run.record.require_no_normalization("act")
        model.set_env(SpacesOnly(run.policy.observation_space, run.actions.space))
    if not is_spaces_only(run.env):
        raise RuntimeError(
            "This model has an env, on which `learn` trains it. For act and observe, make one with "
            "NDQN.from_spaces, or load one without an env."
        )
    return cast(VecEnv, run.env)
