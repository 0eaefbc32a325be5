"""The driver of `learn_offline`: updates from the replay alone. An update stands where `learn` has an env step."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, EvalCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from tqdm.auto import tqdm

from sb3_ndqn.config.values import Whole, check
from sb3_ndqn.overrides import replaced
from sb3_ndqn.persistence.hooks import announce_run, callbacks_in
from sb3_ndqn.run import tryouts
from sb3_ndqn.run.attributes import Model, configure, read_again
from sb3_ndqn.run.online import choose_for, prepare_evaluations
from sb3_ndqn.run.own_loop import undisturbed
from sb3_ndqn.run.progress import Call
from sb3_ndqn.run.run import Run

_LARGEST_GROUP = 64  # of updates in one call. Larger ones are no quicker.
_SCHEDULE_STAGES = 100  # schedules move between groups, so a run has at least this many


def learn(
    model: Model, updates: int, given: MaybeCallback, log_interval: int | None, log: Callable[[], Logger], bar: bool
) -> None:
    """Take that many updates. `log` opens the logger, and `bar` says whether to show a progress bar."""
    run = model.training_run
    updates = check(Whole, "updates", updates)
    log_interval = check(Whole, "log_interval", log_interval or 0)
    if not run.has_data:
        raise ValueError(
            "learn_offline has nothing to learn from, as the replay is empty. Call add_data or load_replay_buffer "
            "first: a saved model does not hold its data."
        )
    read_again(model)
    is_interlude = run.progress.steps < run.progress.online.end or (run.own_loop is not None and run.own_loop.has_begun)
    kept = run.choices.chosen if is_interlude else {}
    with undisturbed(run):
        choose_for(model, updates, is_offline=True, tried=tryouts.settings_for(model, updates, bar))
        with _offline_call(run, updates, log()):
            run.until_learn_ends.callback(lambda: configure(model, run.choices.adopt(run.config, kept)))
            _warn_if_never_synced(run)
            callback = _initialised(model, given)
            prepare_evaluations(run, callback)
            run.progress.has_learnt_offline |= updates > 0
            names = {"self": model, "callback": callback, "total_timesteps": run.progress.call.end}
            callback.on_training_start(names, {})
            _take_updates(model, callback, callbacks_in(callback) if given else [], log_interval, bar)
            run.learner.log_metrics()
            callback.on_training_end()


def _take_updates(
    model: Model, root: BaseCallback, callbacks: list[BaseCallback], log_interval: int, bar: bool
) -> None:
    run, progress = model.training_run, model.training_run.progress
    call = progress.call
    updates = call.end - call.first
    group = min(max(updates // _SCHEDULE_STAGES, 1), _LARGEST_GROUP)
    between_groups = [each for each in callbacks if _serves_offline(each)]
    sees_each_update = any(not (_serves_offline(each) or isinstance(each, CallbackList)) for each in callbacks)
    goes_on = True
    with tqdm(total=updates, initial=progress.updates - call.first, unit="update", disable=not bar) as shown:
        while goes_on and (step := progress.updates) < call.end:
            for each in between_groups:
                each.on_rollout_start()
            into_group = (step - call.first) % group
            call.remaining = 1 - (step - call.first - into_group) / updates
            due = [every - step % every for every in (run.config.target_update_interval, log_interval) if every]
            count = 1 if sees_each_update else min(call.end - step, group - into_group, *due)
            model.train(count, run.config.batch_size)
            progress.updates = step = step + count  # also under a subclass's `train` that does not count them
            if step % run.config.target_update_interval == 0:
                run.learner.sync_target()
            shown.update(count)
            if callbacks:
                run.wait()
                goes_on = bool(root.on_step())
            if log_interval and (step % log_interval == 0 or step == call.end or not goes_on):
                _dump_logs(run)


@contextmanager
def _offline_call(run: Run, updates: int, logger: Logger) -> Iterator[None]:
    """Count in updates for the length of the block. Afterwards a run on envs goes on, in its own log."""
    progress, earlier = run.progress, run.progress.call
    run.wait()
    run.metrics.clear()
    progress.call = Call(True, progress.updates, progress.updates + updates, start_time=time.time_ns())
    progress.call.logger = logger
    try:
        with run.running():
            yield
    finally:
        progress.call = earlier
        if vars(earlier).setdefault("logger", logger) is not logger:
            logger.close()


def _warn_if_never_synced(run: Run) -> None:
    call, interval = run.progress.call, run.config.target_update_interval
    if call.first < call.end < interval and "target_update_interval" not in run.choices.chosen:
        warnings.warn(
            f"learn_offline counts target_update_interval={interval} in updates, so this run ends before the first "
            "sync, and values spread no further than n_steps. Lower it, or take more updates.",
            stacklevel=4,
        )


def _initialised(model: Any, given: MaybeCallback) -> BaseCallback:
    given = CallbackList(given) if isinstance(given, list) else given
    root = given if isinstance(given, BaseCallback) else ConvertCallback(given)
    callbacks = callbacks_in(root)
    for each in callbacks:
        is_ours = any(kind.__module__.startswith("sb3_ndqn.") for kind in type(each).__mro__)
        if is_ours and not (isinstance(each, EvalCallback) or _serves_offline(each)):
            raise ValueError(
                f"{type(each).__name__} follows the steps of an env, and learn_offline takes none. SnapshotCallback, "
                "and SB3's EvalCallback and CheckpointCallback, work here."
            )
    announce_run(root, None)
    # EvalCallback insists on a training env, only to compare its type with its own.
    env = model.env or next((each.eval_env for each in callbacks if isinstance(each, EvalCallback)), None)
    with replaced(model, "env", env):
        root.init_callback(model)
    return root


def _serves_offline(callback: BaseCallback) -> bool:
    """Tell whether a callback works between groups of updates, and does not need to see each."""
    return getattr(callback, "serves_offline", False)


def _dump_logs(run: Run) -> None:
    call = run.progress.call
    seconds = max(time.time_ns() - call.start_time, 1) / 1e9
    run.learner.log_metrics()
    call.logger.record("time/updates_per_second", int((run.progress.updates - call.first) / seconds))
    call.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
    call.logger.dump(run.progress.updates)
