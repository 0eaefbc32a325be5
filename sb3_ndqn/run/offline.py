"""The run of `learn_offline`: updates from the replay alone. An update stands where `learn` has an env step."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from tqdm.auto import tqdm

from sb3_ndqn.persistence.hooks import announce_run, callbacks_in
from sb3_ndqn.run.build import Parts

_LARGEST_GROUP = 64  # of updates in one call. Larger ones are no quicker.
_SCHEDULE_STAGES = 100  # schedules move between groups, so a run has at least this many
_OF_THE_ENVS_RUN = ("num_timesteps", "_num_timesteps_at_start", "_current_progress_remaining", "start_time")


class Plan(NamedTuple):
    updates: int
    log_interval: int  # 0 for no log
    progress_bar: bool


def require_data(buffer: ReplayBuffer | None) -> None:
    if buffer is None or not (buffer.size() or _has_demonstrations(buffer)):
        raise ValueError(
            "learn_offline has nothing to learn from, as the replay is empty. Call add_data or load_replay_buffer "
            "first: a saved model does not hold its data."
        )


def _has_demonstrations(buffer: ReplayBuffer | None) -> bool:
    return (shown := getattr(buffer, "demonstrations", None)) is not None and shown.size() > 0


@contextmanager
def counting_updates(model: OffPolicyAlgorithm, parts: Parts, tb_log_name: str) -> Iterator[None]:
    """Within it, `num_timesteps` counts the model's updates, since callbacks, the log and schedules all go by that.

    Afterwards a run on the env goes on from where it stood, and in its own log.
    """
    before = {name: getattr(model, name) for name in _OF_THE_ENVS_RUN}
    paused_until = parts.pacer.paused_until
    earlier_logger = vars(model).get("_logger")
    if not model._custom_logger:
        model._logger = configure_logger(model.verbose, model.tensorboard_log, tb_log_name)
    model.num_timesteps = model._num_timesteps_at_start = model._n_updates
    model._current_progress_remaining, model.start_time = 1.0, time.time_ns()
    parts.pacer.paused_until, parts.pacer.is_offline = 0, True
    outer, parts.until_learn_ends = parts.until_learn_ends, ExitStack()  # a run of `act` and `observe` may be open
    parts.trainer.runner.wait()
    parts.metrics.clear()
    try:
        with parts.trainer.runner.running(), parts.until_learn_ends:
            yield
    finally:
        vars(model).update(before)
        parts.pacer.paused_until, parts.pacer.is_offline = paused_until, False
        parts.until_learn_ends = outer
        if earlier_logger is not None and earlier_logger is not model.logger:
            model.logger.close()
            model._logger = earlier_logger


def ready_callback(model: OffPolicyAlgorithm, given: MaybeCallback) -> BaseCallback | None:
    if given is None or given == []:
        return None
    given = CallbackList(given) if isinstance(given, list) else given
    callbacks = callbacks_in(given)
    for each in callbacks:
        is_ours = any(kind.__module__.startswith("sb3_ndqn.") for kind in type(each).__mro__)
        if is_ours and not (isinstance(each, EvalCallback) or _serves_offline(each)):
            raise ValueError(
                f"{type(each).__name__} follows the steps of an env, and learn_offline takes none. SnapshotCallback, "
                "and SB3's EvalCallback and CheckpointCallback, work here."
            )
    announce_run(given, None)
    env = model.env
    # EvalCallback insists on a training env, only to compare its type with its own.
    model.env = env or next((each.eval_env for each in callbacks if isinstance(each, EvalCallback)), None)
    try:
        return OffPolicyAlgorithm._init_callback(model, given)
    finally:
        model.env = env


def _serves_offline(callback: BaseCallback) -> bool:
    """Such a callback works between groups of updates, and does not need to see each."""
    return getattr(callback, "serves_offline", False)


def run(
    model: OffPolicyAlgorithm, parts: Parts, plan: Plan, callback: BaseCallback | None, record: Callable[[], None]
) -> None:
    """`record` waits for the updates, and hands their metrics to the logger."""
    first = model._num_timesteps_at_start
    last, group = first + plan.updates, min(max(plan.updates // _SCHEDULE_STAGES, 1), _LARGEST_GROUP)
    if first < last < _sync_interval(model) and "target_update_interval" not in vars(model)["_chosen"]:
        warnings.warn(
            f"learn_offline counts target_update_interval={_sync_interval(model)} in updates, so this run ends before "
            "the first sync, and values spread no further than n_steps. Lower it, or take more updates.",
            stacklevel=3,
        )
    if callback is not None:
        callback.on_training_start({"self": model, "callback": callback, "total_timesteps": last}, {})
    callbacks = [each for each in callbacks_in(callback) if not isinstance(each, CallbackList)]
    between_groups = [each for each in callbacks if _serves_offline(each)]
    sees_each_update = len(callbacks) > len(between_groups)
    goes_on, done = True, model.num_timesteps - first
    with tqdm(total=plan.updates, initial=done, unit="update", disable=not plan.progress_bar) as bar:
        while goes_on and (step := model.num_timesteps) < last:
            for each in between_groups:
                each.on_rollout_start()
            into_group = (step - first) % group
            model._current_progress_remaining = 1 - (step - first - into_group) / plan.updates
            due = [interval - step % interval for interval in (_sync_interval(model), plan.log_interval) if interval]
            count = 1 if sees_each_update else min(last - step, group - into_group, *due)
            model.train(gradient_steps=count, batch_size=model.batch_size)
            model.num_timesteps = step = step + count
            if step % _sync_interval(model) == 0:
                parts.trainer.sync_target(model.tau)
            bar.update(count)
            if callback is not None:
                parts.trainer.runner.wait()
                goes_on = bool(callback.on_step())
            if plan.log_interval and (step % plan.log_interval == 0 or step == last or not goes_on):
                record()
                _dump_logs(model, step - first, max(time.time_ns() - model.start_time, 1) / 1e9)
    record()
    if callback is not None:
        callback.on_training_end()


def _sync_interval(model: OffPolicyAlgorithm) -> int:
    return max(int(vars(model)["target_update_interval"]), 1)  # a callback may change it


def _dump_logs(model: OffPolicyAlgorithm, updates: int, seconds: float) -> None:
    model.logger.record("time/updates_per_second", int(updates / seconds))
    model.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
    model.logger.dump(model.num_timesteps)
