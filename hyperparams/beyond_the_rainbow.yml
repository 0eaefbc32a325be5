# "Beyond The Rainbow: High Performance Deep Reinforcement Learning on a Desktop PC" (Clark and others, 2025).
# Not reproduced here. It needs a GPU.
# Departures from the authors' code:
# - Epsilon follows their exponential decay in straight pieces, which stay within 0.02 of it.
# - The log-policy that Munchausen adds to a reward comes from the target network. Theirs comes from the online one.
# - Acting averages 8 evenly spaced quantiles, and not 8 random ones.
# - Priorities are the quantile loss, and not the absolute TD errors.
# - Importance weights are divided by the batch's largest.
# - FIRE is pressed at each reset, as SB3's wrappers do.

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        {terminal_on_life_loss: false, action_repeat_probability: 0.25}
  frame_stack: 4
  native_atari: true
  n_envs: 64
  policy: CnnPolicy
  n_timesteps: 50_000_000
  buffer_size: 1_048_576
  learning_starts: 200_000
  learning_rate: 0.0001
  batch_size: 256
  train_freq: 1
  target_update_interval: 32_000  # 500 updates
  gamma: 0.997
  n_steps: 3
  double: false
  torso: {kind: impala, width: 2, pool: 6, norm: spectral}
  head: {kind: iqn, quantiles: 8, acting_quantiles: 8}
  noisy: true
  munchausen: true
  prioritized: {alpha: 0.2, beta: 0.2, final_beta: 0.2}
  epsilon:  # 0.01 + 0.99 exp(-step / 2,000,000), and none in the second half
    0: 1
    500_000: 0.781
    1_000_000: 0.61
    2_000_000: 0.374
    3_000_000: 0.231
    4_000_000: 0.144
    6_000_000: 0.059
    8_000_000: 0.028
    12_000_000: 0.012
    16_000_000: 0.01
    24_999_999: 0.01
    25_000_000: 0
  precision: fp32
  policy_kwargs: {optimizer_kwargs: {eps: 0.0000195}}
