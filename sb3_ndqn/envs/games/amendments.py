"""What the envs of several players tell of a step beyond Gymnasium's interface, and how that enters its transition."""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.envs.vec_envs import layers_of, members_have
from sb3_ndqn.transition import Transition

TURN_PASSES = "turn_passes"  # in an info: whether the next observation is the opponent's
PLAYED_IN = "played_in"  # in an info: the place in the vector env whose action was taken


def passes_turns(env: VecEnv | None) -> bool:
    """Tell whether the model makes the moves of both players of a game."""
    return env is not None and members_have(env, "passes_turns") and env.get_attr("passes_turns")[0] is True


def amendment_for(env: VecEnv) -> Callable[[Transition], Transition] | None:
    """Return the function that completes this env's transitions, if they need one."""
    if hasattr(type(layers_of(env)[-1]), "has_stand_ins"):
        return _with_actions_taken
    return _with_turns if passes_turns(env) else None


def _with_turns(step: Transition) -> Transition:
    return step._replace(passes=np.array([info[TURN_PASSES] for info in step.infos]))


def _with_actions_taken(step: Transition) -> Transition:
    return step._replace(actions=step.actions[[info[PLAYED_IN] for info in step.infos]])
