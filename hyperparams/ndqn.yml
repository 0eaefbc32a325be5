# RL Zoo's entries for `--algo ndqn`. docs/performance.md has their measured scores.

default:
  policy: auto
  n_timesteps: 1_000_000

atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  native_atari: auto
  n_envs: 16
  policy: CnnPolicy
  torso: {kind: compact, features_dim: 512}
  head: {kind: c51, atoms: 32}
  downscale: 2
  center_frames: true
  augment: {shift: 1, share: 0.25}
  parallel: true
  n_timesteps: 800_000
  eval_freq: 400_000  # a good agent's games are long
  learning_rate: lin_0.002
  weight_decay: 0.2
  batch_size: 128
  buffer_size: 200_000
  replay_buffer_kwargs: {keep_decoded: true}
  learning_starts: 2000
  train_freq: 1
  gamma: 0.98
  n_steps: 4
  double: false
  munchausen: {tau: 0.01, alpha: 0.8}
  average_weights: 300
  target_update_interval: 500
  exploration_fraction: 0.02
  exploration_final_eps: 0.005
  exploration_repeat: 100
  stats_window_size: 20
  policy_kwargs: {optimizer_kwargs: {eps: 0.000015}}

PongNoFrameskip-v4:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  native_atari: true
  n_envs: 16
  policy: CnnPolicy
  torso: compact
  downscale: 2
  center_frames: true
  parallel: true
  n_timesteps: 700_000  # a limit: stop_when_solved ends the run
  # Training games lag, and weights that stand still play better than they show, so tests start at a low score.
  stop_when_solved: {score: 19.5, start_at: 8, every: 8000, sequential: true, give_up_at: 6}
  learning_rate: {0: 0.0009, 170_000: 0.0003, 400_000: 0.0001}
  batch_size: 64
  buffer_size: 80_000
  replay_buffer_kwargs: {keep_decoded: true}
  learning_starts: 2000
  train_freq: 1
  gamma: 0.98
  n_steps: 7
  target_update_interval: 256
  exploration_fraction: 0.02
  exploration_final_eps: 0.003
  stats_window_size: 10
  policy_kwargs: {optimizer_class: th.optim.AdamW, optimizer_kwargs: {eps: 0.000015, weight_decay: 0.15}}

ALE/Pong-v5:  # with sticky actions
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  native_atari: true
  n_envs: 16
  policy: CnnPolicy
  torso: {kind: compact, features_dim: 512}
  head: {kind: c51, atoms: 32}
  downscale: 2
  center_frames: true
  parallel: true
  n_timesteps: 2_000_000  # a limit: stop_when_solved ends the run
  stop_when_solved: {score: 16.5, start_at: 12, every: 24_000, games: 30, sequential: true}
  learning_rate: {0: 0.003, 300_000: 0.0008, 600_000: 0.0003, 1_500_000: 0.0001}
  weight_decay: 0.2
  batch_size: 128
  buffer_size: 200_000
  replay_buffer_kwargs: {keep_decoded: true}
  learning_starts: 2000
  train_freq: 1
  gamma: 0.99
  n_steps: 4
  double: false
  munchausen: {tau: 0.015, alpha: 0.9}
  average_weights: 300
  target_update_interval: 500
  epsilon: {0: 1, 18_000: 0.025, 300_000: 0.025, 600_000: 0.003}  # a good player gains more from few random actions
  stats_window_size: 10
  policy_kwargs: {optimizer_kwargs: {eps: 0.000015}}

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 128_000
  n_envs: 32
  learning_rate: lin_0.003
  batch_size: 256
  buffer_size: 100_000
  learning_starts: 1000
  train_freq: 1
  gamma: 0.995
  n_steps: 20
  loss: mse
  target_update_interval: 320
  exploration_fraction: 0.15
  exploration_final_eps: 0.1
  policy_kwargs: {net_arch: [128, 128]}

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 384_000
  n_envs: 32
  learning_rate: lin_0.002
  batch_size: 256
  buffer_size: 400_000
  learning_starts: 1000
  train_freq: 1
  n_steps: 5
  loss: mse
  target_update_interval: 3200
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [128, 128]}

MountainCar-v0:
  normalize: {norm_obs: true, norm_reward: false}  # the speed's range is a thirteenth of the position's
  policy: MlpPolicy
  n_timesteps: 160_000
  n_envs: 16
  learning_rate: lin_0.003
  batch_size: 128
  buffer_size: 100_000
  learning_starts: 1000
  train_freq: 1
  n_steps: 5
  target_update_interval: 800
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  exploration_repeat: 50
  policy_kwargs: {net_arch: [128, 128]}

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 480_000
  n_envs: 24
  learning_rate: lin_0.002
  batch_size: 256
  buffer_size: 300_000
  learning_starts: 1000
  train_freq: 1
  gamma: 0.995
  n_steps: 10
  loss: mse
  target_update_interval: 1200
  exploration_fraction: 0.1
  exploration_final_eps: 0.05
  policy_kwargs: {net_arch: [128, 128]}
