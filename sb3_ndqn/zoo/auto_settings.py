"""The entry's key `auto_settings`, which gives a named policy what "auto" would choose."""

from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.envs.games.self_play import self_play_envs
from sb3_ndqn.run import auto
from sb3_ndqn.zoo.config import Entry


def with_auto_settings(arguments: Entry, env: VecEnv, steps: int, n_envs: int) -> Entry:
    """Complete the arguments of NDQN. A policy that "auto" would not choose keeps its own network."""
    if arguments["policy"] in (auto.NAME, auto.policy_for(env.observation_space)):
        return arguments | {"policy": auto.NAME}
    run = auto.Run(steps, n_envs, is_self_play=bool(self_play_envs(env)))
    chosen = auto.for_run(env.observation_space, run, arguments)
    print(auto.in_words(chosen))
    return chosen | arguments
