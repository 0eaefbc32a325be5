# "Rainbow: Combining Improvements in Deep Reinforcement Learning" (Hessel and others, 2018). Not reproduced here.
# Sigma is the paper's 0.5. A footnote there suggests 0.1 for noise drawn on a CPU, as ours is, and DeepMind's DQN Zoo
# has 0.1. To try that, add `-params "noisy:{'sigma': 0.1}"`.
# Departures:
# - Priorities are the cross-entropy, which is the paper's KL divergence plus the target's entropy.
# - Importance weights are divided by the batch's largest.
# - `ndqn eval` plays without noise, at an epsilon of 0.001. DQN Zoo evaluates with noise, and no epsilon.
# - FIRE is pressed at each reset, as SB3's wrappers do.

atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 50_000_000
  buffer_size: 1_000_000
  learning_starts: 20_000
  learning_rate: 0.0000625
  batch_size: 32
  train_freq: 4
  target_update_interval: 8000
  n_steps: 3
  torso: nature
  head: {kind: c51, v_min: -10, v_max: 10}
  noisy: {sigma: 0.5}
  prioritized: {alpha: 0.5, beta: 0.4}
  exploration_initial_eps: 0
  exploration_final_eps: 0
  precision: fp32
  policy_kwargs: {optimizer_kwargs: {eps: 0.00015}}
