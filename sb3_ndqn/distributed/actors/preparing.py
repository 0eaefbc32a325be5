"""What a model and its env must be like for actors, and what they get of both."""

from stable_baselines3.common.vec_env import SubprocVecEnv, is_vecenv_wrapped
from torch import nn

from sb3_ndqn.config.options import Config
from sb3_ndqn.distributed.actors.messages import Blueprint
from sb3_ndqn.distributed.ray_nodes import require_ray
from sb3_ndqn.envs.adapters.gym_vector import GymVecEnv
from sb3_ndqn.envs.bonus_wrappers import VecBonus
from sb3_ndqn.envs.games.self_play import self_play_envs
from sb3_ndqn.envs.spaces_only import is_spaces_only
from sb3_ndqn.learning.averaging import resting_copy
from sb3_ndqn.networks.heads import Head
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run.run import Run


def require_fit_for_actors(run: Run, overrides_acting: bool) -> None:
    config, env, buffer = run.config, run.env, run.replay_buffer
    if not config.actors or env is None:
        return
    require_ray("actors")
    base = env.unwrapped
    conflicts = {
        "SubprocVecEnv, as each actor is a process already. Use DummyVecEnv": isinstance(base, SubprocVecEnv),
        "a vector env of Gymnasium's. Give a single env, or SB3's DummyVecEnv": isinstance(base, GymVecEnv),
        "self-play, whose opponents live in this process. Give the env a fixed opponent": self_play_envs(env),
        "from_spaces, act or observe, which have no env to copy. Give an env": is_spaces_only(env),
        f"the replay_buffer_class {type(buffer).__name__}, which would sum rewards across actors. Drop it": (
            not isinstance(buffer, CompressedReplayBuffer)
        ),
        "your own predict, sample or _sample_action, which they would pass over. Drop it": overrides_acting,
        "a bonus wrapper, which would count each actor's visits apart. Use the option bonus": (
            is_vecenv_wrapped(env, VecBonus)
        ),
        "exploration='lll', whose counts must be at hand for each action. Use bonus='e_values'": (
            config.exploration["kind"] == "lll"
        ),
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise ValueError(f"actors cannot be used with {conflict}, or set actors=0.")


def blueprint_for(config: Config, env_copy: bytes, network: nn.Module) -> Blueprint:
    # The priorities of a distributional head are its losses, which acting does not give.
    estimates_errors = bool(config.prioritized) and type(as_network(network).head) is Head
    acting = config.downscale, config.backend != "torch", config.exploration_repeat
    return Blueprint(env_copy, resting_copy(network).cpu(), *acting, estimates_errors)
