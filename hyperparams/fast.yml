# The `atari` entry of ndqn.yml, for any game, even one that has an entry of its own: `--algo ndqn -conf fast`.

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
