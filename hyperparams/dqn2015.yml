# "Human-level control through deep reinforcement learning" (Mnih and others, 2015). Not reproduced here.
# Its scores are at an epsilon of 0.05, so compare with `ndqn eval --epsilon 0.05`.
# Departures:
# - torch's RMSprop adds its epsilon outside the square root, and our loss is the batch's mean and not its sum.
#   0.1 / 32 stands in for the paper's 0.01.
# - The target is copied every 10,000 agent steps, as in the authors' code. The paper's table counts updates.
# - Frames are resized by area, and FIRE is pressed at each reset, as SB3's wrappers do.

atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 50_000_000
  buffer_size: 1_000_000
  learning_starts: 50_000
  learning_rate: 0.00025
  batch_size: 32
  train_freq: 4
  target_update_interval: 10_000
  n_steps: 1
  double: false
  dueling: false
  max_grad_norm: .inf
  epsilon: {50_000: 1, 1_050_000: 0.1}
  precision: fp32
  policy_kwargs: dict(optimizer_class=th.optim.RMSprop, optimizer_kwargs=dict(alpha=0.95, eps=0.003125, centered=True))
