"""Getting a Run ready to learn from envs, around SB3's own set-up."""

import warnings
from collections.abc import Callable
from typing import cast

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.values import StepBudget, check
from sb3_ndqn.envs.adapters.playing import in_training, prepare_to_play
from sb3_ndqn.envs.games.amendments import passes_turns
from sb3_ndqn.envs.games.self_play import require_league, self_play_envs
from sb3_ndqn.envs.vec_source import require_finite
from sb3_ndqn.persistence.hooks import announce_run, callbacks_in
from sb3_ndqn.run import auto
from sb3_ndqn.run.attributes import Model, configure, read_again
from sb3_ndqn.run.gauge import Findings
from sb3_ndqn.run.run import Run

SetUp = Callable[..., tuple[int, BaseCallback]]  # takes and returns what SB3's `_setup_learn` does


def set_up(
    model: Model, set_up_as_sb3: SetUp, total_timesteps: object, callback: MaybeCallback, is_new: bool, *logging: object
) -> tuple[int, BaseCallback]:
    """Plan a call of `learn`, let SB3 reset the env and start the log and the callbacks, and check what they gave."""
    run, progress = model.training_run, model.training_run.progress
    env = cast(VecEnv, run.env)
    budget = check(StepBudget, "total_timesteps", total_timesteps)
    read_again(model)
    if is_new or progress.steps >= progress.call.end:
        choose_for(model, budget, start=0 if is_new else progress.steps)
    else:  # a run that was cut short keeps its plan
        configure(model, run.choices.adopt(run.config, {}))
    run.until_learn_ends.enter_context(in_training(env))
    end = _begin(run, budget, is_new)  # before the callbacks start, as one of them may restore a snapshot
    announce_run(callback, env)
    total, ready = set_up_as_sb3(budget, callback, is_new, *logging)
    require_league(env)
    require_finite("observation", progress.obs, progress.steps)
    progress.call.end = end
    if total > 0:
        progress.note_remaining()
        progress.epsilon = run.pacer.epsilon(run.config, progress.steps)
    prepare_evaluations(run, ready)
    run.learner.choose_backend()
    run.tell_backend()
    run.clock.restart()
    return total, ready


def choose_for(
    model: Model, budget: float, start: int = 0, is_offline: bool = False, tried: Settings | None = None
) -> None:
    """Settle the options that depend on the budget of a run that begins at step `start`.

    :param tried: The settings that have won the tryouts on a table
    """
    run = model.training_run
    outlook = auto.Outlook(
        budget,
        run.n_envs,
        start,
        is_offline,
        is_self_play=bool(self_play_envs(run.env)),
        is_pretrained=run.progress.updates > 0,
        has_data=run.has_data,
        plays_both_seats=passes_turns(run.env),
        has_branches=bool(run.actions.index_shape),
        findings=run.gauge.findings if start > 0 else Findings(),
        tried=tried,
    )
    configure(model, run.choices.for_run(run.config, run.policy.observation_space, outlook))


def follow_findings(model: Model) -> None:
    """Let "auto" look at the run's steps and choose again, if that is due."""
    run, progress = model.training_run, model.training_run.progress
    is_due = progress.steps >= max(run.gauge.next_look, run.warm_up) and not progress.unfinished_rollout
    shows_state = not run.config.recurrent  # or an action could act on through what the observations leave out
    if not (is_due and shows_state and run.choices.follows_findings and run.has_data):
        return
    run.wait()
    before, inputs = run.gauge.findings, getattr(run.policy.q_net, "inputs", None)
    interval = auto.steps_between_looks(run.budget.final_step)
    findings = run.gauge.look(progress.steps, run.replay_buffer, inputs, interval)
    if findings != before:
        earlier = run.choices.chosen
        configure(model, run.choices.for_findings(run.config, findings))
        if changed := {name: value for name, value in run.choices.chosen.items() if value != earlier.get(name)}:
            print(auto.change_in_words(run.progress.steps, findings, changed))


def prepare_evaluations(run: Run, callback: BaseCallback) -> None:
    """Make each EvalCallback's env pass on its masks, and play whole games."""
    for each in callbacks_in(callback):
        if isinstance(each, EvalCallback):
            run.until_learn_ends.callback(prepare_to_play(each.eval_env))


def warn_of_odd_syncs(run: Run) -> None:
    """Warn of settings under which the target network does not move as one would expect."""
    if run.config.tau == 0:
        warnings.warn(
            "tau=0 freezes the target network, so values never spread further than n_steps. "
            "For a full copy at each target update, set tau=1.",
            stacklevel=3,
        )
    if run.n_envs > (interval := run.config.target_update_interval):
        warnings.warn(
            "The number of environments used is greater than the target network update interval "
            f"({run.n_envs} > {interval}), so it is updated every {run.n_envs} steps.",
            stacklevel=3,
        )


def _begin(run: Run, budget: int, is_new: bool) -> int:
    """Get the parts ready for a run, and return the step at which its schedules end."""
    step = run.progress.steps
    run.disconnect()  # the env may have been wrapped in place
    run.crew.begin(run)
    run.metrics.clear()
    if is_new or run.progress.obs is None:
        run.restart_episodes()
    if is_new:
        run.gauge.restart()
        run.health.restart()
        run.pacer.restart()
    elif step > 0 and not run.has_data:
        run.pacer.pause_to_refill(step, budget, run.config.learning_starts)
    return run.budget.plan(step, run.progress.call.end, budget + (0 if is_new else step), is_new)
