# For any Atari game, in many hours: the usual network, on frames at full size. `--algo ndqn -conf long`.

atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
  buffer_size: 1_000_000
  learning_rate: 0.0001
  batch_size: 32
  learning_starts: 20_000
  target_update_interval: 4000
  train_freq: 4
  exploration_fraction: 0.025
  exploration_final_eps: 0.01
