"""Training from the user's own loop: the steps of `learn`, taken as `act` and `observe` are called."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from typing_extensions import TypedDict

from sb3_ndqn.config.values import StepBudget, Whole, check
from sb3_ndqn.envs.relay import Relay, Seen, checked_value, relay_in
from sb3_ndqn.envs.source import Outcome, Source
from sb3_ndqn.persistence.hooks import hooks_in
from sb3_ndqn.run.build import Parts
from sb3_ndqn.spaces.masks import flags_in, require_legal_action

DEFAULT_STEPS, DEFAULT_LOG_INTERVAL = 50_000, 4
_REWARD, _FLAG = spaces.Box(-np.inf, np.inf, (), np.float32), spaces.Discrete(2)


class Plan(TypedDict):
    """What a zip keeps, so that a loaded model goes on with its run."""

    total_timesteps: int
    log_interval: int


class _Model(OffPolicyAlgorithm):
    """For type checking: what is used of NDQN, which imports this module."""

    parts: Parts
    _own_plan: Plan | None
    _own_loop: "OwnLoop | None"
    _source: Source | None
    _source_for: Callable[[object], Source]
    _episodes_restarted: Callable[[], None]
    _record_metrics: Callable[[], None]
    _train_if_due: Callable[[int], None]
    _warm_up: int


class _Choice(NamedTuple):
    actions: np.ndarray  # as the env takes them
    buffer_actions: np.ndarray


def make_plan(total_timesteps: object, log_interval: object) -> Plan:
    if (steps := check(StepBudget, "total_timesteps", total_timesteps)) == 0:
        raise ValueError("total_timesteps must be at least 1: it is the length of the schedules.")
    interval = check(Whole, "log_interval", log_interval or 0)
    return Plan(total_timesteps=steps, log_interval=interval)


def make_relay(observation_space: object, action_space: object) -> Relay:
    if not isinstance(observation_space, spaces.Space) or not isinstance(action_space, spaces.Space):
        raise TypeError(
            "from_spaces takes two spaces of gymnasium.spaces, such as Box(-1, 1, (4,)) and Discrete(2). "
            f"Got {observation_space!r} and {action_space!r}."
        )
    return Relay(observation_space, action_space)


def loop_of(owner: OffPolicyAlgorithm) -> "OwnLoop":
    """A loaded model gets its loop here. One that `set_env` has given a real env is refused."""
    model = cast(_Model, owner)
    if model._own_loop is None or model._own_loop.env is not model.env:
        model._own_loop = OwnLoop(model)
    return model._own_loop


def require_env(owner: OffPolicyAlgorithm) -> None:
    """For `learn`, which takes over from a loop if the model has been given an env since."""
    model = cast(_Model, owner)
    if relay_in(model.env) is not None:
        raise RuntimeError(
            "This model has no env for learn to play. Train it with act and observe, or give it an env with set_env."
        )
    if model._own_loop is not None:
        model._own_loop.close("learn has taken over")
        model._own_loop = None


def keep_resumed_run(owner: OffPolicyAlgorithm, method: str) -> None:
    """Refuse a call by which a program that sets its model up at each start would undo the run that it has resumed."""
    loop = cast(_Model, owner)._own_loop
    if loop is not None and loop.has_begun and not (loop.has_acted or loop.is_busy):
        raise RuntimeError(
            f"This model was just restored from a snapshot, and {method} would throw that away. Call it only "
            "`if not snapshots.has_resumed`, where snapshots is your SnapshotCallback."
        )


@contextmanager
def undisturbed(owner: OffPolicyAlgorithm) -> Iterator[None]:
    """Keep a signal from taking a snapshot of an open loop while the block changes the model."""
    loop = cast(_Model, owner)._own_loop
    if loop is None or loop.is_busy:
        yield
        return
    loop.is_busy = True
    try:
        yield
    finally:
        loop.become_idle()


class OwnLoop:
    """A new run begins at the first `act`. A call whose arguments are refused changes nothing."""

    def __init__(self, model: OffPolicyAlgorithm, callback: MaybeCallback = None) -> None:
        self._model = cast(_Model, model)
        self._relay, self._plan = self._attach()
        self.env = model.env
        # A loaded model knows nested observations only by their flat layout.
        self._is_flat = self._relay.observation_space == model.observation_space
        self._given_callback = callback
        self._callback: BaseCallback | None = None  # set once the run has begun
        self._updating, self._until_closed = ExitStack(), ExitStack()
        self._is_updating = self.has_acted = self._has_ended = self._was_stopped = False
        self._rollout: TrainFreq | None = None  # the length of the one that is under way
        self._steps = self._episodes = 0  # of that rollout
        self._choice: _Choice | None = None  # whose outcome has not been reported
        self._may_drop_choice = False
        self._unstored: tuple[np.ndarray, Outcome] | None = None  # a step that waits for the mask of its next state
        self.is_busy = False
        self._when_idle: Callable[[], None] | None = None
        self._warned: set[str] = set()
        self._closed_as: str | None = None

    @property
    def has_begun(self) -> bool:
        return self._callback is not None

    @property
    def is_between_steps(self) -> bool:
        """Whether every action has had its outcome, and every outcome is stored."""
        return self._choice is None and self._unstored is None

    @property
    def rollout_so_far(self) -> tuple[int, int] | None:
        """The steps and episodes of the rollout that is under way, if one is."""
        return self._model.parts.pacer.unfinished_rollout if self._rollout is None else (self._steps, self._episodes)

    def take_up_earlier_run(self) -> None:
        """Go on at once with a run that has a snapshot, so that the model is the trained one before any `act`."""
        if any(hooks.has_earlier_run for hooks in hooks_in(self._given_callback)):
            stand_in = deepcopy(self._relay.observation_space).sample()  # for the reset, which the snapshot undoes
            with undisturbed(self._model):
                self._begin_run(self._relay.read(stand_in, "obs"))

    def expect_masks(self) -> None:
        """Be ready for the masks of a resumed run, before `act` has been given one."""
        if not self._model.parts.masks.apply:
            self._take_mask(np.ones(self._model.parts.actions.count, bool), is_given=True)
            self._model._source_for(self.env)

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

    def act(self, observation: object, action_masks: ArrayLike | None) -> Any:
        self._require_open()
        if self._choice is not None and not self._may_drop_choice:
            self._may_drop_choice = True
            raise RuntimeError(
                "act was called twice without observe. Report the last action's outcome with observe. If that is "
                "lost, call act once more, which drops the action. To act without learning, use predict."
            )
        seen = self._read(observation, "obs")
        mask = self._mask_at(seen, action_masks, must_allow_one=True)
        if mask is None and (self._relay.has_masks or self._model.parts.masks.has_method):
            raise self._model.parts.masks.none_given()
        self.is_busy = True
        try:
            if self._unstored is not None and not self._relay.stands_at(seen):
                self._store()  # this mask is another state's, so that of the step's next state stays unknown
            self._take_mask(mask, is_given=action_masks is not None)
            if not self.has_begun:
                self._begin_run(seen)
            self._model.parts.clock.lap("env")
            if self._unstored is not None:
                self._store()
            self._begin_rollout()
            self._move_to(seen, may_jump=not self.has_acted or self._choice is not None)
            self.has_acted = True
            self._choice = _Choice(*self._model._sample_action(self._model._warm_up))
            self._may_drop_choice = False
            self._model.parts.clock.lap("act")
        finally:
            self.become_idle()
        action = self._choice.actions[0]
        return int(action) if isinstance(self._model.action_space, spaces.Discrete) else deepcopy(action)

    def observe(
        self,
        next_observation: object,
        reward: object,
        terminated: object,
        truncated: object,
        action_masks: ArrayLike | None,
        action: object,
    ) -> bool:
        self._require_open()
        if self._choice is None:
            raise RuntimeError("observe reports the outcome of an action, and none is waiting. Call act first.")
        self._may_drop_choice = True  # if this outcome is refused, the user may have no better one
        seen = self._read(next_observation, "next_obs")
        checked_value(_REWARD, reward, "reward")
        is_terminal, is_cut = _flag(terminated, "terminated"), _flag(truncated, "truncated")
        mask = self._mask_at(seen, action_masks, must_allow_one=not (is_terminal or is_cut))
        choice = self._choice if action is None else self._overridden(action)
        lacks_mask = self._relay.has_masks and action_masks is None
        if lacks_mask and mask is None:
            mask = np.zeros(self._model.parts.actions.count, bool)  # unknown, so no value is backed up from there
            if is_cut and not is_terminal:
                self._warn_once(
                    "The action mask at a time limit is unknown, so no value is backed up from that state. "
                    "Pass it to observe as action_masks."
                )
        self.is_busy = True
        try:
            self._choice, self._relay.seen, self._relay.mask = None, seen, mask
            self._relay.outcome = float(np.asarray(reward).item()), is_terminal, is_cut
            self._step(choice)
            # The next `act` brings the mask, but none can be counted on once the run is over.
            if not (lacks_mask and self._relay.is_in_episode) or self._was_stopped or self._is_at_end():
                self._store()
        finally:
            self.become_idle()
        return not self._has_ended

    # Taking in what the user gives

    def _require_open(self) -> None:
        if self._closed_as is not None:
            raise RuntimeError(f"{self._closed_as}, so this loop has ended. The model can still predict and save.")

    def _attach(self) -> tuple[Relay, Plan]:
        model = self._model
        plan = model._own_plan
        if plan is None:  # a model that `learn` trained goes on along the schedules of that run
            plan = make_plan(model._total_timesteps or DEFAULT_STEPS, DEFAULT_LOG_INTERVAL)
        if (relay := relay_in(model.env)) is None:
            if model.env is not None:
                raise RuntimeError(
                    "This model has an env, on which `learn` trains it. For act and observe, make one with "
                    "NDQN.from_spaces, or load one without an env."
                )
            if model.n_envs != 1:
                raise ValueError(f"This model was trained on {model.n_envs} envs. Load it with n_envs=1 for act.")
            model.parts.record.require_no_normalization("act")
            relay = Relay(model.observation_space, model.action_space)
            model.set_env(relay)
        model._own_plan = plan
        return relay, plan

    def _read(self, observation: object, name: str) -> Seen:
        record = self._model.parts.record
        return self._relay.read(record.as_the_model_takes(observation) if self._is_flat else observation, name)

    def _mask_at(self, seen: Seen, given: ArrayLike | None, must_allow_one: bool) -> np.ndarray | None:
        """The flags in the user's own form, or None if they gave none and the observation holds none."""
        parts = self._model.parts
        if given is None and parts.masks.has_key:
            given = parts.masks.flags_in_observations(parts.record.as_the_model_takes(seen.value), 1)
        if given is None:
            return None
        flags = flags_in(given)
        legal = parts.masks.legal(flags, 1)
        if must_allow_one:
            require_legal_action(legal)
        return flags

    def _take_mask(self, mask: np.ndarray | None, is_given: bool) -> None:
        self._relay.mask = mask
        if is_given and not self._relay.has_masks:
            self._model._source = None  # the next one finds the masks
            self._relay.offer_masks()

    def _overridden(self, action: object) -> _Choice:
        actions = self._model.parts.actions
        value = checked_value(actions.space, action, "action")
        taken = np.fromiter([value], object) if actions.space.shape is None else np.array([value])
        flat = actions.encode(taken).astype(np.int64)
        if self._relay.mask is not None and not actions.masks(self._relay.mask, 1)[0, actions.to_index(flat)[0]]:
            raise ValueError(f"The action {action} is illegal under the mask that act was given.")
        return _Choice(taken, flat)

    def _move_to(self, seen: Seen, may_jump: bool) -> None:
        model, relay = self._model, self._relay
        if relay.is_in_episode:
            if relay.stands_at(seen):
                return
            if not may_jump:
                self._warn_once(
                    "act got another observation than the last next_obs, so a new episode begins, and the old one's "
                    "score is not logged. If you cut an episode short, pass truncated=True at its last step."
                )
            model._episodes_restarted()
            for hooks in hooks_in(self._callbacks):
                hooks.on_episodes_restarted()
        assert model.env is not None
        relay.seen, relay.is_in_episode = seen, True
        model._last_obs = model.env.reset()  # type: ignore[assignment]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=4)

    def become_idle(self) -> None:
        self.is_busy = False
        job, self._when_idle = self._when_idle, None
        if job is not None:
            job()

    # The run, in the order of `learn` and `collect_rollouts`

    @property
    def _callbacks(self) -> BaseCallback:
        assert self._callback is not None
        return self._callback

    def _begin_run(self, first: Seen) -> None:
        model, plan = self._model, self._plan
        is_new = model.num_timesteps == 0
        steps = max(plan["total_timesteps"] - model.num_timesteps, 0)
        self._relay.seen = first
        with ExitStack() as undo:
            undo.callback(self._release)
            self._begin_updating()
            with model.parts.until_learn_ends:
                total, callback = model._setup_learn(steps, self._given_callback, is_new, "NDQN")
                names = {"self": model, "total_timesteps": total, "callback": callback, "tb_log_name": "NDQN"}
                names |= {"log_interval": plan["log_interval"], "reset_num_timesteps": is_new, "progress_bar": False}
                callback.on_training_start(names, globals())
                self._until_closed = model.parts.until_learn_ends.pop_all()
            undo.pop_all()
        self._callback = callback
        self._has_ended = model.num_timesteps >= plan["total_timesteps"]

    def _begin_updating(self) -> None:
        if not self._is_updating:
            self._updating.enter_context(self._model.parts.trainer.runner.running())
            self._is_updating = True

    def _begin_rollout(self) -> None:
        if self._rollout is None:
            self._begin_updating()
            pacer = self._model.parts.pacer
            is_under_way = pacer.unfinished_rollout is not None
            self._rollout = cast(TrainFreq, self._model.train_freq)
            self._steps, self._episodes = pacer.begin_rollout()
            if is_under_way:
                for hooks in hooks_in(self._callbacks):
                    hooks.on_run_resumed()
            else:
                self._callbacks.on_rollout_start()
            self._model.parts.clock.lap("callbacks")

    def _step(self, choice: _Choice) -> None:
        model = self._model
        outcome = model._source_for(model.env).step(choice.actions)
        model.parts.clock.lap("env")
        model.num_timesteps += 1
        self._steps += 1
        self._unstored = choice.buffer_actions, outcome
        if self._has_ended:  # the schedules stay at their ends
            model._total_timesteps = max(model._total_timesteps, model.num_timesteps)
        names: dict[str, Any] = dict(zip(("new_obs", "rewards", "dones", "infos"), outcome, strict=True))
        names |= choice._asdict() | {"env": model.env, "replay_buffer": model.replay_buffer}
        names |= {"train_freq": self._rollout, "learning_starts": model._warm_up, "action_noise": None}
        names |= {"num_collected_steps": self._steps, "num_collected_episodes": self._episodes}
        self._callbacks.update_locals(names)
        self._was_stopped |= not self._callbacks.on_step()
        model.parts.clock.lap("callbacks")

    def _is_rollout_over(self) -> bool:
        return self._rollout is None or not should_collect_more_steps(self._rollout, self._steps, self._episodes)

    def _is_at_end(self) -> bool:
        """As in `learn`, the last rollout is a whole one."""
        is_spent = self._model.num_timesteps >= self._plan["total_timesteps"]
        return is_spent and not self._has_ended and self._is_rollout_over()

    def _store(self) -> None:
        assert self._unstored is not None
        (buffer_actions, outcome), self._unstored = self._unstored, None
        model, interval = self._model, self._plan["log_interval"]
        model._update_info_buffer(outcome.infos, outcome.dones)
        model._store_transition(model.replay_buffer, buffer_actions, *outcome)  # type: ignore[arg-type]
        model._on_step()
        if outcome.dones[0]:
            self._episodes += 1
            model._episode_num += 1
            if interval and model._episode_num % interval == 0:
                model.dump_logs()
        model.parts.clock.lap("store")
        if self._was_stopped:
            self._stop()
        elif self._is_rollout_over():
            self._end_rollout()

    def _end_rollout(self) -> None:
        model, self._rollout = self._model, None
        self._callbacks.on_rollout_end()
        model.parts.clock.lap("callbacks")
        model._train_if_due(self._steps)
        if self._is_at_end():
            self._end_run()
        else:
            self._begin_rollout()

    def _end_run(self) -> None:
        self._has_ended, self._is_updating = True, False
        self._model.parts.trainer.runner.wait()
        with self._updating:
            self._callbacks.on_training_end()
        self._model._record_metrics()

    def _stop(self) -> None:
        """A callback has ended training. The user's loop may go on, but no update or callback does."""
        if not self._has_ended:
            self._end_run()
        self._release()
        self._callback = self._model._init_callback(None)

    def _release(self) -> None:
        """Give back what the run holds: threads, locks and signal handlers."""
        self._is_updating = False
        with self._until_closed:
            self._updating.close()


def _flag(value: object, name: str) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    try:
        return bool(checked_value(_FLAG, value, name))
    except ValueError:
        raise ValueError(f"{name} must be True or False. Got {value!r:.100}.") from None
