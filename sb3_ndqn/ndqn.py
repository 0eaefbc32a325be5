"""The algorithm: its arguments and its parts. Its base classes act, train and save."""

import warnings
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn import settings as options
from sb3_ndqn._acting_layer import ActingAlgorithm
from sb3_ndqn.acting.epsilon import Explorer
from sb3_ndqn.acting.guides import make_guides
from sb3_ndqn.common.actions import Actions
from sb3_ndqn.common.phases import PhaseClock
from sb3_ndqn.envs.masks import has_mask_method
from sb3_ndqn.learning.learner import Learner
from sb3_ndqn.learning.optimizer import fuse
from sb3_ndqn.learning.runners import InlineRunner, ParallelRunner
from sb3_ndqn.persistence import model_file
from sb3_ndqn.persistence.training_state import restore_guides
from sb3_ndqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, make_policy
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.factory import make_replay_buffer


class NDQN(ActingAlgorithm):
    """DQN with n-step returns, double targets and a dueling network, over a compressed replay.

    Takes every argument of SB3's DQN, with the same meaning, and:

    :param n_steps: Rewards summed before the target bootstraps
    :param double: Whether the online network chooses the next action, for the target network to value
    :param dueling: Whether Q-values come from separate value and advantage streams
    :param loss: "huber" or "mse"
    :param huber_delta: The TD error at which the Huber loss turns from square to linear
    :param precision: "fp32", "bf16", or "auto": bf16 for convolutional networks on hardware that has it
    :param exploration_repeat: The most steps for which training holds a random action
    :param parallel: Whether updates run on a thread of their own, beside acting and sampling
    :param compile: Whether to run the update through `torch.compile`, with CUDA graphs on a GPU
    :param torso: "nature", "data_efficient", "compact" or "impala", or a dict with such a "kind" and its settings
    :param downscale: Shrinks images by this factor inside the model, which still takes them at full size
    :param center_frames: Whether to subtract the mean image of the warm-up
    :param head: "scalar", "c51", "qr" or "iqn", or a dict with such a "kind" and its settings
    :param prioritized: Whether to replay surprising transitions more often. This and the rest also take a dict.
    :param noisy: Whether to explore through learnt noise in the weights
    :param munchausen: Whether to add the log-policy to the reward, and back up softly
    :param augment: Whether to shift the images of each batch at random
    :param ensemble: The number of bootstrapped heads, or a dict with "heads" and their settings
    :param bonus: "counts" or "e_values", a reward for novelty, or a dict with such a "kind" and its settings
    :param exploration: "epsilon", or "lll" to favour actions with high E-values, or such a dict
    :param epsilon: A value, or values by step, in place of DQN's linear decay. `learning_rate` takes such a dict too.
    :param reward_scale: Multiplies the rewards that are learnt from, bonus included. Logged scores stay raw.
    :param reward_clip: Then keeps them within this distance of 0
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | dict[int, float] = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 3,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = True,
        dueling: bool = True,
        loss: str = "huber",
        huber_delta: float = 1.0,
        precision: str = "auto",
        exploration_repeat: int = 1,
        parallel: bool = False,
        compile: bool = False,
        torso: str | dict[str, Any] | None = None,
        downscale: int = 1,
        center_frames: bool = False,
        head: str | dict[str, Any] = "scalar",
        prioritized: bool | dict[str, Any] = False,
        noisy: bool | dict[str, Any] = False,
        munchausen: bool | dict[str, Any] = False,
        augment: bool | dict[str, Any] = False,
        ensemble: int | dict[str, Any] = 1,
        bonus: str | dict[str, Any] | None = None,
        exploration: str | dict[str, Any] = "epsilon",
        epsilon: float | dict[int, float] | None = None,
        reward_scale: float = 1.0,
        reward_clip: float | None = None,
    ) -> None:
        if env is not None:
            env = maybe_make_env(env, verbose)
            Actions(env.action_space)  # before SB3 trips over a space that it cannot store
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            sde_support=False,
            support_multi_env=True,
        )
        self.target_update_interval = target_update_interval
        self.exploration_fraction = exploration_fraction
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.max_grad_norm = max_grad_norm
        self.double = double
        self.dueling = dueling
        self.loss = loss
        self.huber_delta = huber_delta
        self.precision = precision
        self.exploration_repeat = exploration_repeat
        self.parallel = parallel
        self.compile = compile
        self.torso = torso
        self.downscale = downscale
        self.center_frames = center_frames
        self.head = head
        self.prioritized = prioritized
        self.noisy = noisy
        self.munchausen = munchausen
        self.augment = augment
        self.ensemble = ensemble
        self.bonus = bonus
        self.exploration: Any = exploration
        self.epsilon = epsilon
        self.reward_scale = reward_scale
        self.reward_clip = reward_clip
        self.exploration_rate = 0.0
        self._has_mask_method = False
        self._last_metrics = {}
        self._n_calls = 0
        self._exploration_horizon: int | None = None  # the run length of which exploration_fraction is a share
        self._keeps_schedules = False
        self._updates_paused_until = 0
        self._ndqn_format = model_file.VERSION
        if _init_setup_model:
            self._setup_model()
            options.check_env_count(self)

    def _setup_model(self) -> None:
        vars(self).update(options.checked(vars(self)))
        options.check_image_options(self)
        self._convert_train_freq()
        self._setup_lr_schedule()
        super().set_random_seed(self.seed)
        self._actions = Actions(self.action_space)
        if self.env is not None:
            self._has_mask_method = has_mask_method(self.env)
        self._guides = make_guides(self)
        restore_guides(self, vars(self).pop("_saved_guides", {}))
        if self.replay_buffer is None:
            self.replay_buffer = make_replay_buffer(self)
        self._seed_generators()
        self.policy = make_policy(self).to(self.device)
        fuse(self.policy.optimizer, self.policy.optimizer_kwargs)
        self.q_net, self.q_net_target = self.policy.q_net, self.policy.q_net_target
        self._learner = Learner(self.policy, self.precision, self.compile, self.parallel)
        self.batch_norm_stats, self.batch_norm_stats_target = self._learner.running_stats
        self._runner = (ParallelRunner if self.parallel else InlineRunner)(self.policy)
        self._clock = PhaseClock()
        self._until_learn_ends = ExitStack()  # for what callbacks must undo even after an error
        self._background_checked = False
        fraction = max(self.exploration_fraction, 1e-12)  # the schedule divides by it
        epsilons = self.exploration_initial_eps, self.exploration_final_eps
        start, end = epsilons if self.exploration["kind"] == "epsilon" else (0.0, 0.0)
        self.exploration_schedule = LinearSchedule(start, end, fraction)
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                "The number of environments used is greater than the target network update interval "
                f"({self.n_envs} > {self.target_update_interval}), so it is updated every {self.n_envs} steps.",
                stacklevel=2,
            )

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_generators()

    def _seed_generators(self) -> None:
        """Training has generators of its own, so that evaluating on the way does not change it."""
        exploration_rng, replay_rng, self._update_rng = np.random.default_rng(np.random.randint(2**31)).spawn(3)
        self._explorer = Explorer(self._actions.flat, self.n_envs, self.exploration_repeat, exploration_rng)
        for guide in self._guides:
            guide.restart(self.n_envs, exploration_rng)
        if isinstance(self.replay_buffer, CompressedReplayBuffer):
            self.replay_buffer.rng = replay_rng
