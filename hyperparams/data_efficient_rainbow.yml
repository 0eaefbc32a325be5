# "When to use parametric models in reinforcement learning?" (van Hasselt, Hessel and Aslanides, 2019).
# Dopamine's agent of the same name is tuned differently, and its scores do not apply.
# Departures: those of rainbow.yml.

atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 100_000
  buffer_size: 100_000
  learning_starts: 1600
  learning_rate: 0.0001
  batch_size: 32
  train_freq: 1
  target_update_interval: 2000
  n_steps: 20
  torso: data_efficient
  head: {kind: c51, v_min: -10, v_max: 10}
  noisy: {sigma: 0.1}
  prioritized: {alpha: 0.5, beta: 0.4}
  exploration_initial_eps: 0
  exploration_final_eps: 0
  precision: fp32
  policy_kwargs: {optimizer_kwargs: {eps: 0.00015}}
