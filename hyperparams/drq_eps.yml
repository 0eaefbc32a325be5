# DrQ, from "Image Augmentation Is All You Need" (Kostrikov, Yarats and Fergus, 2021), with the lower epsilon of
# "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (Agarwal and others, 2021).
# The settings and the network are those of Dopamine's DrQ_eps.gin.
# Departures:
# - Images are shifted, but their intensity is not scaled at random.
# - FIRE is pressed at each reset, as SB3's wrappers do.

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
  target_update_interval: 1
  double: false  # with a sync before every update, the paper's double targets are the same as these, but slower
  n_steps: 10
  torso: padded
  augment: {shift: 4}
  max_grad_norm: .inf
  epsilon: {1600: 1, 6600: 0.01}
  precision: fp32
  policy_kwargs: {optimizer_kwargs: {eps: 0.00015}}
