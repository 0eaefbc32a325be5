"""The algorithm: SB3's contract and the arguments. The work is done by its parts, as docs/architecture.md shows."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, SupportsFloat, TypeVar, cast

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import (
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.acting.actor import Exploring
from sb3_ndqn.acting.predictor import State
from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config import options as settings
from sb3_ndqn.config.arguments import noting_given
from sb3_ndqn.config.schedules import value_at
from sb3_ndqn.config.values import Flag, StepBudget, Whole, check
from sb3_ndqn.distributed.actors.original import Original
from sb3_ndqn.distributed.actors.preparing import blueprint_for, require_fit_for_actors
from sb3_ndqn.distributed.actors.source import ActorSource, Demand
from sb3_ndqn.envs.adapters.adapting import AnyEnv, adapted, policy_for_layout
from sb3_ndqn.envs.atari.whole_games import attach_real_resets
from sb3_ndqn.envs.games.self_play import require_league, self_play_envs
from sb3_ndqn.envs.masks import attach_masks, find_masks, in_training, offer_masks
from sb3_ndqn.envs.recipes.recipe import VecEnvClass
from sb3_ndqn.envs.source import Outcome, Source, Turn
from sb3_ndqn.envs.vec_source import VecEnvSource, require_finite
from sb3_ndqn.learning.autoscale import fit_scales, has_scales, is_fit_due, updates_to_next_fit
from sb3_ndqn.learning.averaging import passing_changes_on
from sb3_ndqn.learning.learner import UpdateRule
from sb3_ndqn.learning.metrics import require_finite_weights
from sb3_ndqn.learning.objective import ExtraLoss
from sb3_ndqn.learning.torch_learner import running_stats
from sb3_ndqn.logged.adding import LogAdder
from sb3_ndqn.logged.formats import LogSource
from sb3_ndqn.networks.inputs import fit_background
from sb3_ndqn.networks.losses import LossFunction
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.torch_private import player_of, q_net_of
from sb3_ndqn.overrides import is_stock
from sb3_ndqn.persistence import loading, model_file, replay_file
from sb3_ndqn.persistence.atomic import PathOrFile, open_to_read
from sb3_ndqn.persistence.hooks import announce_run, callbacks_in
from sb3_ndqn.persistence.parameters import check_parameters, read_parameters
from sb3_ndqn.persistence.saved_code import require_training_code
from sb3_ndqn.persistence.weights_file import read_weights, weights_layout, write_weights
from sb3_ndqn.policies import (
    CnnPolicy,
    MlpPolicy,
    MultiInputPolicy,
    chooses_own_actions,
    make_policy,
    predicts_as_stock,
)
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.replay.replay import Replay, Returns
from sb3_ndqn.run import auto, build, offline, own_loop
from sb3_ndqn.run.assignments import checking_assignments
from sb3_ndqn.run.health import largest_return
from sb3_ndqn.run.pacer import Pace
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.checks import check_observation, require_usable_space
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Infos, is_exploring_actors

_Tuple = TypeVar("_Tuple", bound=NamedTuple)
_UPDATES_PER_DEVICE_READ = 100


class _Attributes:
    """An object's attributes by key, so that parts can read options without being handed the model."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> object:
        return getattr(self._owner, name)


@cache
def _fields_of(kind: type[NamedTuple]) -> attrgetter:
    return attrgetter(*kind._fields)


@checking_assignments
class NDQN(OffPolicyAlgorithm):
    """DQN with n-step returns, double targets and a dueling network, over a compressed replay.

    It takes every argument of SB3's DQN, with the same meaning, and those listed here. An option that has settings
    also takes them as a dict, as in `prioritized={"alpha": 0.5}` or `head={"kind": "c51", "atoms": 21}`. A class or a
    function can be given by its import path.

    :param policy: A name or a class, as in DQN. Or "auto", which chooses the policy and every setting that you do not
        give, from the spaces and the budget.
    :param n_steps: How many rewards are summed before the target network's value is added. DQN's default is 1.
    :param double: Whether the online network chooses the next action, for the target network to value
    :param dueling: Whether Q-values come from separate value and advantage streams
    :param loss: "huber", "mse", or a function from values and targets to a loss for each
    :param huber_delta: The TD error at which the Huber loss turns from square to linear
    :param backend: "native" for compiled CPU kernels, "torch", or "auto": the kernels wherever they apply
    :param precision: "fp32", "bf16", or "auto": bf16 for convolutional networks on a GPU that has it
    :param exploration_repeat: The most steps for which training holds a random action
    :param parallel: Whether updates run on a thread of their own, beside acting and sampling
    :param compile: Whether to run the update through `torch.compile`, with CUDA graphs on a GPU
    :param torso: The convolutions for images: "nature", "data_efficient", "compact", "padded" or "impala". Or
        "mlp" for other observations, or the class of a features extractor.
    :param downscale: Shrinks images by this factor inside the model, which still takes them at full size
    :param center_frames: Whether to subtract from each image the mean of those seen before `learning_starts`
    :param head: What the network learns: "scalar" for mean returns, "c51", "qr" or "iqn" for their distribution, or a
        subclass of `Head`
    :param prioritized: Whether to replay transitions with large errors more often
    :param noisy: Whether to explore through learnt noise in the weights
    :param munchausen: Whether to add the log-probability of the action taken to its reward, as Munchausen DQN does
    :param augment: Whether to shift the images of each batch at random
    :param ensemble: The number of bootstrapped heads. Each episode of training follows one of them.
    :param bonus: A reward for novelty: "counts" of visits, or "e_values", which also credit novelty further ahead
    :param exploration: "epsilon" for random actions, or "lll" to favour those that lead to little-visited states
    :param epsilon: A value, or values by step, in place of DQN's linear decay. `learning_rate` takes such a dict too.
    :param reward_scale: Multiplies the rewards that are learnt from, bonus included. Logged scores stay raw.
    :param reward_clip: Keeps the scaled rewards within this distance of 0
    :param extra_loss: A function from the batch and its Q-values to a further loss for each row
    :param sampler: A subclass of `Sampler`, which chooses the transitions of each batch
    :param autoscale: Whether to learn the scale of each input and of the values, so that the env's units do not matter
    :param cell_codes: Whether the numbers in small grids name things, as MiniGrid's do, and so get a flag each
    :param conservative: The weight of CQL's penalty on actions that the data did not take, for `learn_offline`
    :param imitation: The weight of the loss that makes a demonstrated action the best one
    :param wait_for_rewards: The warm-up goes on until this many rewards other than 0 have come, or half the run is over
    :param recurrent: Whether the network has a memory of the episode so far, which is an LSTM
    :param average_weights: The model plays with an average of its weights over about this many updates. 0 is off.
    :param actors: How many processes on Ray play copies of the env, for this one to learn from. 0 is off.
    """

    policy: DQNPolicy
    _given: list[str]
    _original: Original | None = None
    _has_actors = False  # in this call of `learn`
    _own_plan: own_loop.Plan | None = None
    _own_loop: own_loop.OwnLoop | None = None
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    @noting_given
    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: AnyEnv | str | None,
        learning_rate: float | Schedule | dict[int, float] = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: Settings | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 3,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Settings | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = True,
        dueling: bool = True,
        loss: str | LossFunction = "huber",
        huber_delta: float = 1.0,
        precision: str = "auto",
        exploration_repeat: int = 1,
        parallel: bool = False,
        compile: bool = False,
        torso: str | type | Settings | None = None,
        downscale: int = 1,
        center_frames: bool = False,
        head: str | type | Settings = "scalar",
        prioritized: bool | Settings = False,
        noisy: bool | Settings = False,
        munchausen: bool | Settings = False,
        augment: bool | Settings = False,
        ensemble: int | Settings = 1,
        bonus: str | Settings | None = None,
        exploration: str | Settings = "epsilon",
        epsilon: float | dict[int, float] | None = None,
        reward_scale: float = 1.0,
        reward_clip: float | None = None,
        extra_loss: str | ExtraLoss | None = None,
        sampler: str | type | Settings | None = None,
        backend: str = "auto",
        autoscale: bool = False,
        cell_codes: bool = False,
        conservative: float = 0.0,
        imitation: float = 1.0,
        wait_for_rewards: int = 0,
        recurrent: bool | Settings = False,
        average_weights: int = 0,
        actors: int | Settings = 0,
    ) -> None:
        if env is not None:
            env = adapted(maybe_make_env(env, verbose))  # type: ignore[arg-type]
            policy = policy_for_layout(policy, env)
            Actions(env.action_space)  # before SB3 trips over a space that it cannot store
            require_usable_space(env.observation_space)
        is_auto = isinstance(policy, str) and policy == auto.NAME
        if is_auto and env is None:
            raise ValueError('The policy "auto" goes by the spaces. Pass an env, or use NDQN.from_spaces.')
        super().__init__(
            auto.policy_for(env.observation_space) if is_auto else policy,  # type: ignore[union-attr]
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
        self.exploration = exploration
        self.epsilon = epsilon
        self.reward_scale = reward_scale
        self.reward_clip = reward_clip
        self.extra_loss = extra_loss
        self.sampler = sampler
        self.backend = backend
        self.autoscale = autoscale
        self.cell_codes = cell_codes
        self.conservative = conservative
        self.imitation = imitation
        self.wait_for_rewards = wait_for_rewards
        self.recurrent = recurrent
        self.average_weights = average_weights
        self.actors = actors
        self.exploration_rate = 0.0
        self._chooser.begin(is_auto, is_normalized=bool(self._vec_normalize_env and self._vec_normalize_env.norm_obs))
        if _init_setup_model:
            self._setup_model()
            self._check_for_training()

    # Building

    @staticmethod
    def _wrap_env(env: AnyEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        wrapped = OffPolicyAlgorithm._wrap_env(adapted(env), verbose, monitor_wrapper)
        attach_real_resets(wrapped)
        return wrapped

    def get_env(self) -> VecEnv | None:
        """The training env. Outside `learn`, its observations bring their action masks to `predict`."""
        if self.env is not None and self.parts.masks.has_method:
            offer_masks(self.env)
        return self.env

    def _setup_model(self) -> None:
        saved = self._take_saved_parts()
        vars(self).update(settings.checked({name: getattr(self, name) for name in settings.OPTIONS}))
        options, space = self._options, self.observation_space
        settings.check_image_options(options, space)
        build.check_cell_codes(options, self._vec_normalize_env)
        self._convert_train_freq()
        self._setup_lr_schedule()
        super().set_random_seed(self.seed)

        actions = Actions(self.action_space)
        masks = Masks(actions, space)
        if saved is not None:
            build.load_saved_part(masks, saved, "masks")
        if self.env is not None:
            find_masks(masks, self.env, was_reset=False)
        guides = build.make_guides(options, space, actions.count)
        if self.replay_buffer is None:
            self.replay_buffer = build.make_buffer(options, self._read(build.BufferSettings), actions, masks, guides)
        seed = np.random.randint(2**31)
        self.policy = make_policy(self.policy_class, self.policy_kwargs, options, space, actions.flat, self.lr_schedule)
        self.policy.to(self.device)
        self.parts: build.Parts = build.make_parts(options, self.policy, actions, masks, guides, self.n_envs)
        if saved is not None:
            self.parts.load_saved_state(saved)
        if self.env is not None:
            self.parts.record.read_layout(self.env)
        self.parts.seed(seed, self.replay_buffer)
        self._source: Source | None = None
        if self.actors and self.env is not None:
            self._original_for_actors()  # which notes the env's calls from here on
        self._storing: Replay | None = None
        self._background_checked = False
        self._backend_told: str | None = None

        self.q_net, self.q_net_target = self.policy.q_net, self.policy.q_net_target
        self.batch_norm_stats, self.batch_norm_stats_target = running_stats(self.policy)
        self._setup_exploration_schedule()
        if self.tau == 0:
            warnings.warn(
                "tau=0 freezes the target network, so values never spread further than n_steps. "
                "For a full copy at each target update, set tau=1.",
                stacklevel=2,
            )
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                "The number of environments used is greater than the target network update interval "
                f"({self.n_envs} > {self.target_update_interval}), so it is updated every {self.n_envs} steps.",
                stacklevel=2,
            )

    def _saved_parts(self) -> StateDict:
        """Return what a zip keeps beside the attributes: plain data, with one state for each part."""
        return self.parts.saved_state() | {"auto": self._chooser.state_dict(), "own_loop": {"plan": self._own_plan}}

    def _take_saved_parts(self) -> StateDict | None:
        """Return the state for the parts that are about to be built: a zip's, the present parts', or none."""
        if hasattr(self, "parts"):
            return self._saved_parts()
        if (saved := vars(self).pop("_parts", None)) is not None:
            self._chooser.load_state_dict(saved["auto"])
            self._own_plan = saved["own_loop"]["plan"]
        return saved

    def _convert_train_freq(self) -> None:
        count, unit = check(settings.OPTIONS["train_freq"], "train_freq", self.train_freq)
        vars(self)["train_freq"] = TrainFreq(count, TrainFrequencyUnit(unit))

    def _setup_exploration_schedule(self) -> None:
        epsilons = self.exploration_initial_eps, self.exploration_final_eps
        start, end = epsilons if self._options["exploration"]["kind"] == "epsilon" else (0.0, 0.0)
        fraction = max(self.exploration_fraction, 1e-12)  # the schedule divides by it
        vars(self)["exploration_schedule"] = LinearSchedule(start, end, fraction)

    @property
    def _chooser(self) -> auto.Chooser:
        return auto.Chooser(vars(self), _DEFAULTS)

    @contextmanager
    def _choosing(self) -> Iterator[auto.Chooser]:
        """Let the block make choices, and then rebuild what is derived from them."""
        rate, final_epsilon = self.learning_rate, self.exploration_final_eps
        yield self._chooser
        self._convert_train_freq()
        if self.learning_rate is not rate:
            self._setup_lr_schedule()
        if self.exploration_final_eps != final_epsilon:
            self._setup_exploration_schedule()

    def _choose_for(self, budget: float, is_offline: bool = False, start: int = 0) -> None:
        """Settle what depends on the budget of a run that begins at step `start`."""
        head_start = self._n_updates > 0, build.holder_of_data(self._replay().buffer) is not None
        with self._choosing() as chooser:
            chooser.plan(auto.Run(budget, self.n_envs, start, is_offline, bool(self_play_envs(self.env)), *head_start))

    def _choose_again(self, chosen: Settings) -> None:
        """For a run that is not over: go back to what "auto" had `chosen`, but for what the user has set since."""
        with self._choosing() as chooser:
            chooser.adopt(chosen)

    def _check_for_training(self) -> None:
        """Kept apart from the other checks, as a model that is loaded only to predict need not pass it."""
        require_training_code(vars(self))
        if self.n_envs > self.buffer_size:
            raise ValueError(f"buffer_size={self.buffer_size} cannot hold one step of {self.n_envs} envs. Raise it.")
        settings.check_train_freq(self.train_freq, self.n_envs)
        if self.actors and self.env is not None:
            overrides_acting = self._overrides_acting() or not is_stock(self, _STOCK_SAMPLE_ACTION)
            require_fit_for_actors(self._options, self.env, self.replay_buffer, overrides_acting)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self.parts.seed(np.random.randint(2**31), self.replay_buffer)

    # Users may change attributes, the buffer or the env between steps, so parts are given them as they are now.

    @property
    def _options(self) -> settings.Options:
        return cast(settings.Options, _Attributes(self))

    def _read(self, kind: type[_Tuple]) -> _Tuple:
        return kind._make(_fields_of(kind)(self))

    def _replay(self, buffer: ReplayBuffer | None = None) -> Replay:
        buffer = self.replay_buffer if buffer is None else buffer
        assert buffer is not None
        return build.make_replay(self._options, buffer, self.parts.actions, self._vec_normalize_env)

    def _source_for(self, env: VecEnv | None) -> Source:
        assert env is not None
        if self._source is None or self._source.env is not env:
            if self._source is not None and self._has_actors:
                raise ValueError(
                    "With actors, the env cannot be replaced during `learn`. Call set_env between two calls."
                )
            local = VecEnvSource(env, self.parts.actions, self.parts.masks)
            self._source = self._actors_beside(local) if self._has_actors else local
            if self.parts.masks.apply:
                self._replay().keep_masks()
        return self._source

    def _original_for_actors(self) -> Original:
        if self._original is None or self._original.env is not self.env:
            self._original = Original(cast(VecEnv, self.env))
        return self._original

    def _actors_beside(self, local: VecEnvSource) -> Source:
        original, at_start = self._original_for_actors(), self.actors

        def demand() -> Demand:
            self.parts.trainer.runner.wait()
            epsilon = 1.0 if self.num_timesteps < self._warm_up else self.exploration_rate
            wanted = settings.actors_of(self._options, at_start), epsilon, self._read(Returns)
            return Demand(*wanted, player_of(self.policy), self._n_updates, self.parts.actor.rng)

        if self.backend_in_use == "native":  # or each actor on this machine would compile the kernels
            self.parts.trainer.learner.acting_values(cast(Observation, self._last_obs), np.random.default_rng(0))
        blueprint = partial(blueprint_for, self._options, original.copy)
        source = ActorSource(local, original, self.parts.masks, blueprint, demand, self.parts.while_waiting)
        self.parts.until_learn_ends.callback(source.close)
        return source

    def _forget_actors(self) -> None:
        """Their episodes end with them, so the next call of `learn` resets the env."""
        self._source, self._last_obs, self._has_actors = None, None, False

    @property
    def backend_in_use(self) -> str:
        """What computes the updates as things stand: "native" or "torch"."""
        rule = build.make_rule(self._options, self.policy)
        return "native" if self.parts.trainer.learner.why_torch(rule) is None else "torch"

    def _current_rule(self) -> UpdateRule:
        """It also settles the backend, and tells the log of a change."""
        if self.policy is not self.parts.policy:
            raise ValueError(
                "model.policy was replaced, and training would go on with the old one. Copy the weights instead, with "
                'model.set_parameters({"policy": other.state_dict()}, exact_match=False).'
            )
        rule = build.make_rule(self._options, self.policy)
        reason = self.parts.trainer.learner.why_torch(rule)
        news = "Using the native backend" if reason is None else f"Using the torch backend, as {reason}"
        if news != self._backend_told:
            self._backend_told = news
            self.logger.log(news)
            if reason is not None and self.backend == "native":
                warnings.warn(f"{news}.", stacklevel=2)
        return rule

    @property
    def _n_calls(self) -> int:
        """DQN's name for the steps of the vector env."""
        return self.parts.pacer.calls

    @_n_calls.setter
    def _n_calls(self, calls: int) -> None:
        self.parts.pacer.calls = calls

    @property
    def _warm_up(self) -> int:
        """The steps of random play: `learning_starts`, less what logged data stands in for."""
        return self.parts.pacer.warm_up(self.learning_starts)

    # The run

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "NDQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as SB3's DQN does, and return the model.

        :param total_timesteps: The steps to take, counted over all envs
        :param callback: One of SB3's callbacks, a list of them, or a function
        :param log_interval: The episodes between two entries of the log
        :param tb_log_name: The name of the run's TensorBoard folder
        :param reset_num_timesteps: Whether to count from step 0 again. Pass False to go on with an earlier run.
        :param progress_bar: Whether to show one
        """
        own_loop.require_env(self)
        with self.parts.trainer.runner.running(), self.parts.until_learn_ends:
            # Callbacks read these locals, so they have SB3's names.
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                rollout = self.collect_rollouts(
                    cast(VecEnv, self.env),
                    callback=callback,
                    train_freq=cast(TrainFreq, self.train_freq),
                    replay_buffer=cast(ReplayBuffer, self.replay_buffer),
                    action_noise=self.action_noise,
                    learning_starts=self._warm_up,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                self._train_if_due(rollout.episode_timesteps)
            callback.on_training_end()
        self._record_metrics()
        return self

    def _train_if_due(self, rollout_steps: int) -> None:
        updates = self.gradient_steps if self.gradient_steps >= 0 else rollout_steps
        if self.num_timesteps > self._warm_up and updates > 0:
            self.train(gradient_steps=updates, batch_size=self.batch_size)

    @classmethod
    def from_spaces(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        total_timesteps: int = own_loop.DEFAULT_STEPS,
        *,
        policy: str | type[DQNPolicy] = auto.NAME,
        callback: MaybeCallback = None,
        log_interval: int | None = own_loop.DEFAULT_LOG_INTERVAL,
        **options: Any,
    ) -> Self:
        """A model without an env, to train with `act` and `observe`, or on logged data.

        :param total_timesteps: The length of the run, which begins at the first `act`. Schedules go by it.
        :param callback: As in `learn`. If it has a `SnapshotCallback` that resumes, the restored model is returned.
        :param log_interval: As in `learn`
        :param options: Any other arguments of NDQN
        """
        relay = own_loop.make_relay(observation_space, action_space)
        plan = own_loop.make_plan(total_timesteps, log_interval)
        model = cls(policy, relay, **options)
        model._own_plan = plan
        model._own_loop = own_loop.OwnLoop(model, callback)
        model._own_loop.take_up_earlier_run()
        return model

    def act(self, obs: object, action_masks: ArrayLike | None = None) -> Any:
        """Choose an action in your own loop, exploring as `learn` would. Report its outcome with `observe`.

        :param obs: One observation. It is copied.
        :param action_masks: A flag for each action, true where it is legal
        :return: An int for a Discrete space, and otherwise a value of the action space
        """
        return own_loop.loop_of(self).act(obs, action_masks)

    def observe(
        self,
        next_obs: object,
        reward: SupportsFloat,
        terminated: bool,
        truncated: bool,
        *,
        action_masks: ArrayLike | None = None,
        action: object = None,
    ) -> bool:
        """Store the outcome of the last `act`, and train if that is due.

        :param next_obs: Where the action led, also if the episode ended there
        :param terminated: Whether the episode came to a real end
        :param truncated: Whether it was cut short, as by a time limit
        :param action_masks: The legal actions in `next_obs`. Without it, the step waits for the next `act`'s mask.
        :param action: The action that was taken, if that was not the one from `act`
        :return: False once the run has had its `total_timesteps`, or a callback has stopped it
        """
        return own_loop.loop_of(self).observe(next_obs, reward, terminated, truncated, action_masks, action)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        parts, planned, step = self.parts, self._total_timesteps, self.num_timesteps
        self._check_for_training()
        budget = check(StepBudget, "total_timesteps", total_timesteps)
        if reset_num_timesteps or step >= planned:  # a run that was cut short keeps its plan
            self._choose_for(budget, start=0 if reset_num_timesteps else step)
        else:
            self._choose_again({})
        self._source = None  # the env may have been wrapped in place
        parts.until_learn_ends.enter_context(in_training(cast(VecEnv, self.env)))
        if self.actors:
            self._original_for_actors().copy_again()  # before the reset, which may open what cannot be copied
            self._has_actors = True
            parts.until_learn_ends.callback(self._forget_actors)
        if reset_num_timesteps or self._last_obs is None:
            self._episodes_restarted()
        if reset_num_timesteps:
            parts.health.restart()
        parts.metrics.clear()
        # Before the callbacks start, as one of them may restore the pacer's state.
        end = parts.pacer.plan(step, planned, budget + (0 if reset_num_timesteps else step), reset_num_timesteps)
        if not reset_num_timesteps and step > 0 and build.holder_of_data(self._replay().buffer) is None:
            parts.pacer.pause_to_refill(step, budget, self.learning_starts)
        announce_run(callback, cast(VecEnv, self.env))
        total, callback = super()._setup_learn(budget, callback, reset_num_timesteps, tb_log_name, progress_bar)
        require_league(cast(VecEnv, self.env))
        require_finite("observation", cast(Observation, self._last_obs), self.num_timesteps)
        self._total_timesteps = end
        if total > 0:
            self._follow_schedules(self._read(Pace))
        self._prepare_evaluations(callback)
        self._current_rule()
        parts.clock.restart()
        return total, callback

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        self._source_for(self.env)  # after the reset, which shows masks in infos, and before a snapshot is restored
        return super()._init_callback(callback, progress_bar)

    def _prepare_evaluations(self, callback: BaseCallback) -> None:
        for each in callbacks_in(callback):
            if isinstance(each, EvalCallback):
                self.parts.until_learn_ends.callback(attach_masks(each.eval_env))
                self.parts.until_learn_ends.callback(attach_real_resets(each.eval_env))

    def _episodes_restarted(self) -> None:
        self.parts.realigner.clear()
        self._replay().end_episodes()
        self.parts.actor.restart()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """SB3's loop, but a step on which a callback stops training is stored, and a NaN never is."""
        # Callbacks read these locals, so they have SB3's names.
        num_collected_steps, num_collected_episodes = self.parts.pacer.begin_rollout()
        continue_training = True
        lap = self.parts.clock.lap
        callback.on_rollout_start()
        lap("callbacks")
        source = self._source_for(env)
        while continue_training and should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            lap("act")
            new_obs, rewards, dones, infos = source.step(actions)
            lap("env")
            self.num_timesteps += env.num_envs
            num_collected_steps += 1

            callback.update_locals(locals())
            continue_training = bool(callback.on_step())
            lap("callbacks")

            if not is_exploring_actors(infos):
                self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._on_step()
            for _ in range(dones.tolist().count(True)):
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
            lap("store")
        if continue_training:
            callback.on_rollout_end()
            lap("callbacks")
        else:
            self.parts.trainer.runner.wait()  # `on_training_end` must see the final weights
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        parts, obs = self.parts, cast(Observation, self._last_obs)
        source = self._source or self._source_for(self.env)
        if (turn := source.turn()) is not None:
            return self._follow(turn)
        masks = source.masks(obs)
        if self._user_chooses_actions():
            parts.actor.last_values = None
            actions, _ = super()._sample_action(learning_starts, action_noise, n_envs)
            return actions, parts.actions.encode(actions)
        epsilon = 1.0 if self.num_timesteps < learning_starts else self.exploration_rate
        flat = parts.actor.act(obs, self._last_obs_as_stored(), masks, Exploring(epsilon, self._exploration_progress()))
        return parts.actions.decode(flat), flat

    def _follow(self, turn: Turn) -> tuple[np.ndarray, np.ndarray]:
        """Stand where the source did, and take its choice as ours."""
        self.parts.clock.lap("env")
        if turn.is_after_gap:
            self._episodes_restarted()
        self._last_obs, self._last_original_obs, self.parts.actor.last_values = turn.obs, turn.stored_obs, turn.values
        flat = self.parts.actions.from_index(turn.actions)
        return self.parts.actions.decode(flat), flat

    def _overrides_acting(self) -> bool:
        """Overriding one of these is how DQN's users change exploration, so acting must then go through them."""
        return (
            not is_stock(self, _STOCK_PREDICT)
            or getattr(self.action_space.sample, "__func__", None) not in _STOCK_SAMPLES
            or chooses_own_actions(self.policy)
        )

    def _user_chooses_actions(self) -> bool:
        is_custom = self._overrides_acting()
        if is_custom and (self.parts.masks.apply or self.parts.actor.steers):
            raise ValueError(
                "Training would choose actions through your own predict or sample, which knows nothing of action "
                "masks, ensemble, recurrent or exploration='lll'. Drop the override, or those."
            )
        return is_custom

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        parts, outcome = self.parts, Outcome(new_obs, reward, dones, infos)
        source, actions = self._source or self._source_for(self.env), parts.actions.to_index(buffer_action.ravel())
        transition, arrived = source.collect(self._last_obs_as_stored(), actions, outcome, self.num_timesteps)
        transition = parts.actor.observe(transition)
        if self._storing is None or self._storing.buffer is not replay_buffer:
            self._storing = self._replay(replay_buffer)
        if (row := parts.realigner.to_store(transition)) is not None:
            self._storing.add(row)
        step, total, warm_up = self.num_timesteps, self._total_timesteps, self._warm_up
        parts.pacer.wait_for_rewards(self.wait_for_rewards, transition.rewards, step, warm_up)
        self._last_obs, self._last_original_obs = new_obs, arrived
        if not is_exploring_actors(infos):
            parts.health.see_step(infos, step, warm_up, self.exploration_rate, total, self.env)
        for guide in parts.actor.guides:
            guide.log(self.logger, transition, self._exploration_progress())

    def _last_obs_as_stored(self) -> Observation:
        return cast(
            Observation, self._last_original_obs if self._source and self._source.stores_raw else self._last_obs
        )

    def _on_step(self) -> None:
        pace = self._read(Pace)
        if self.parts.pacer.tick(pace):
            self.parts.trainer.sync_target(self.tau)
        self._follow_schedules(pace)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _follow_schedules(self, pace: Pace) -> None:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self.exploration_rate = self.parts.pacer.epsilon(pace, self.num_timesteps)

    def _exploration_progress(self) -> float:
        return self.parts.pacer.exploration_progress(self.exploration_fraction, self.num_timesteps)

    def _setup_lr_schedule(self) -> None:
        rate: Any = self.learning_rate
        present = value_at(rate, self.num_timesteps) if isinstance(rate, tuple) else rate
        vars(self)["lr_schedule"] = FloatSchedule(present)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        require_training_code(vars(self))
        parts, replay = self.parts, self._replay()
        if self.num_timesteps < parts.pacer.paused_until:
            return
        replay.follow(self._read(Returns), 1 - self._current_progress_remaining)
        if not self._background_checked:
            fit_background(self.policy, build.holder_of_data(replay.buffer) or replay.buffer)
            self._background_checked = True
        last = self._n_updates + gradient_steps
        while (count := last - self._n_updates) > 0:
            if has_scales(self.policy):
                count = min(count, updates_to_next_fit(self._n_updates))
                if is_fit_due(self._n_updates):
                    self._record_metrics()  # in the units that they have
                    alters_rewards = bool(self.bonus or self._vec_normalize_env)
                    fit_scales(self.policy, replay, bool(self.conservative), alters_rewards)
            parts.trainer.train(replay, count, batch_size, self._current_rule(), self._begin_updates)
            parts.trainer.average(self._n_updates, count, self.average_weights)
            self._n_updates += count
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.num_timesteps >= parts.pacer.final_step:
            parts.trainer.runner.wait()
        if self.device.type == "cpu" and not parts.trainer.runner.is_busy:  # here, reading them waits for nothing
            self._record_metrics()

    def _begin_updates(self) -> None:
        if len(self.parts.metrics) >= _UPDATES_PER_DEVICE_READ:
            self._record_metrics()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        if isinstance(self.learning_rate, tuple):  # points go by steps, and SB3's schedules by progress
            self._setup_lr_schedule()
        super()._update_learning_rate(optimizers)

    def _record_metrics(self) -> None:
        self.parts.trainer.runner.wait()
        network = as_network(q_net_of(self.policy))
        if means := self.parts.metrics.take(network.units):
            network.head.check_range(means["train/mean_max_q"])
            self.parts.health.values.see(means["train/mean_max_q"], self.num_timesteps, self._largest_return)
        for key, value in means.items():
            self.logger.record(key, value)

    def _largest_return(self) -> float:
        return largest_return(self._replay().buffer, self._options, self._vec_normalize_env, self.num_timesteps)

    def dump_logs(self) -> None:
        self._record_metrics()
        for phase, seconds in self.parts.clock.seconds.items():
            self.logger.record(f"time/{phase}_seconds", seconds)
        if self._source is not None:
            self._source.log(self.logger)
        super().dump_logs()

    # Logged data

    def add_data(self, source: LogSource, demonstrations: bool = False) -> Self:
        """Put logged transitions into the replay, and return the model. They count towards `learning_starts`.

        :param source: A local Minari dataset or its id, the path of an .npz, or a dict. The last two have the keys
            observations, actions, rewards, next_observations, terminations and truncations, and may have action_masks
            and next_action_masks.
        :param demonstrations: Whether they are an expert's, to be imitated and never overwritten
        :raises ValueError: For bad data, naming the row. Nothing is stored then.
        """
        if demonstrations and self.recurrent:
            raise ValueError("recurrent takes no demonstrations. Add them as plain data, and set conservative.")
        parts, normalizer = self.parts, self._vec_normalize_env
        if normalizer is None:
            parts.record.require_no_normalization("add_data")
        adder = LogAdder(
            self.replay_buffer, parts.actions, parts.masks, parts.actor.guides, normalizer, parts.record.layout
        )
        with own_loop.undisturbed(self):
            parts.pacer.logged_rows += adder.add(source, check(Flag, "demonstrations", demonstrations))
        return self

    def learn_offline(
        self,
        updates: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str = "NDQN_offline",
        progress_bar: bool = False,
    ) -> Self:
        """Train on what the replay holds, with no env step, and return the model. A later `learn` needs no warm-up.

        Whatever `learn` counts in env steps is counted in updates here, such as `target_update_interval`.

        :param updates: The gradient steps to take
        :param callback: As in `learn`. It is called after each update.
        :param log_interval: The updates between two entries of the log
        :param tb_log_name: The name of the run's TensorBoard folder
        :param progress_bar: Whether to show one
        """
        counts = check(Whole, "updates", updates), check(Whole, "log_interval", log_interval or 0)
        plan = offline.Plan(*counts, progress_bar)
        offline.require_data(self.replay_buffer)
        is_in_loop = self._own_loop is not None and self._own_loop.has_begun
        kept = self._chooser.chosen if is_in_loop or self.num_timesteps < self._total_timesteps else {}
        with own_loop.undisturbed(self):
            self._choose_for(plan.updates, is_offline=True)
            with offline.counting_updates(self, self.parts, tb_log_name):
                self.parts.until_learn_ends.callback(self._choose_again, kept)
                if (ready := offline.ready_callback(self, callback)) is not None:
                    self._prepare_evaluations(ready)
                self.parts.pacer.has_learnt_offline |= plan.updates > 0
                offline.run(self, self.parts, plan, ready, self._record_metrics)
        return self

    # Using the model

    def predict(
        self,
        observation: Observation,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, State]:
        """Choose a legal action for one observation, or for each of a batch.

        :param observation: As the model's env gives it. Tuples, nested spaces and text are taken as they come.
        :param state: What the last call returned. It is the memory of a `recurrent` model. With `ensemble`, it keeps
            each env on one head for an episode.
        :param episode_start: Whether each env has just begun an episode, and so starts with a new state
        :param deterministic: Whether to take the best action, or the one that most heads of an ensemble vote for.
            If not, `noisy` layers add their noise, and an action is random with the chance `exploration_rate`.
        :param action_masks: A flag for each action, true where it is legal
        :return: The action or actions, and the state for the next call
        """
        observation = self._get_ready_for(observation)
        epsilon = None if deterministic else self.exploration_rate
        is_quick = predicts_as_stock(self.policy)
        return self.parts.predictor.predict(
            self.policy, observation, state, episode_start, action_masks, epsilon, is_quick
        )

    def q_values(
        self, observation: Observation, state: State = None, episode_start: np.ndarray | None = None
    ) -> np.ndarray:
        """Float32 Q-values: [actions] for one observation, [batch, actions] for a batch.

        For a `recurrent` model, pass the `state` and `episode_start` that `predict` gets with this observation.
        """
        observation = self._get_ready_for(observation)
        return self.parts.predictor.q_values(self.policy, observation, state, episode_start)

    def value_and_advantages(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the Q-values, and how far each lies above it. In a dueling network, these are its two streams."""
        q_values = self.q_values(observation)
        value = q_values.mean(axis=-1)
        return value, q_values - value[..., None]

    def make_env(
        self, n_envs: int = 1, seed: int | None = None, vec_env_cls: VecEnvClass | None = None, **env_kwargs: object
    ) -> VecEnv:
        """Build the env that the model was trained on, with its wrappers, frame stack and frozen normalisation.

        :param n_envs: The number of copies
        :param seed: The seed of the first copy
        :param vec_env_cls: The class of vector env, such as `SubprocVecEnv`
        :param env_kwargs: Arguments for the env itself, such as `render_mode`
        """
        self.parts.record.update(self.env)
        return self.parts.record.make_env(n_envs, seed, vec_env_cls, **env_kwargs)

    def _get_ready_for(self, observation: object) -> Observation:
        converted = self.parts.record.as_the_model_takes(observation)
        # VecNormalize turns whole numbers into fractions, and leaves their space as it was.
        is_normalized = (
            self._vec_normalize_env or self.parts.record.normalization or self._last_original_obs is not None
        )
        check_observation(converted, self.observation_space, bool(is_normalized))
        self.parts.trainer.runner.wait()
        return converted

    # Saving and loading

    def get_parameters(self) -> dict[str, dict]:
        """The state dicts of the networks and of the optimiser, under the keys "policy" and "policy.optimizer"."""
        self.parts.trainer.runner.wait()
        return super().get_parameters()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights into this model, and leave its settings as they are. For DQN's, build it with `dueling=False`.

        :param load_path_or_dict: A model's zip, or a dict as `get_parameters` returns it
        :param exact_match: Whether all weights and the optimiser must be there. If not, those that are get loaded.
        :param device: Where a zip's tensors are read to
        """
        own_loop.keep_resumed_run(self, "set_parameters")
        parameters, mask_source = load_path_or_dict, None
        if not isinstance(parameters, dict):
            with open_to_read(load_path_or_dict, ".zip") as file:
                parameters = read_parameters(file, load_path_or_dict, device, self._get_torch_save_params()[0])
                mask_source = model_file.saved_mask_source(file, load_path_or_dict)
        aliases = {"q_net": self.q_net, "q_net_target": self.q_net_target}
        check_parameters(parameters, dict(self.policy.named_modules(prefix="policy")) | aliases, exact_match)
        self.parts.trainer.runner.wait()
        with passing_changes_on(self.policy):
            super().set_parameters(parameters, exact_match, device)
        self.parts.masks.expect(mask_source)
        self.parts.metrics.clear()

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write SB3's zip. A save that fails, or whose weights have diverged, leaves the old file as it was."""
        self._refuse_if_diverged()
        self.parts.record.update(self.env)
        model_file.save_model(self, path, exclude, include, self._saved_parts())

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: AnyEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: Settings | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Open a zip saved by NDQN, or by the DQN of SB3 1.0 or later. No code in it runs, unless you `trust` it.

        Given an `env` or a `seed`, it seeds the global generators of Python, NumPy and torch, as SB3 does. Given
        neither, it leaves them alone, so loading an opponent does not disturb a run.

        :param path: The zip, with or without its suffix, or an open file
        :param env: The env to train on. A model that only predicts needs none.
        :param device: Where the networks go
        :param custom_objects: Objects to use in place of saved ones, which are then not read
        :param print_system_info: Whether to print the versions that saved the zip, and the present ones
        :param force_reset: Whether the next `learn` resets `env`
        :param trust: Whether to run the pickles in the zip, and to import and call whatever it names
        :param kwargs: Settings that replace the saved ones, apart from those that shape the network
        """
        request = loading.Request(env, device, custom_objects or {}, print_system_info, force_reset, trust, kwargs)
        return loading.load_model(cls, path, request)

    def save_weights(self, path: str | Path) -> None:
        """Write the Q-network alone as safetensors, which holds no pickle and so is safe to take from a stranger."""
        self._refuse_if_diverged()
        layout = weights_layout(self._options, self.observation_space, self.action_space)
        write_weights(path, player_of(self.policy), layout, self.parts.masks.source)

    def load_weights(self, path: str | Path) -> None:
        """Read a file of `save_weights` into all the policy's networks. The spaces and network must match."""
        own_loop.keep_resumed_run(self, "load_weights")
        self.parts.trainer.runner.wait()
        layout = weights_layout(self._options, self.observation_space, self.action_space)
        mask_source = read_weights(path, [self.q_net, self.q_net_target, player_of(self.policy)], layout)
        self.parts.masks.expect(mask_source)
        self.parts.metrics.clear()

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Write the replay, still compressed. Only a `replay_buffer_class` of the user's is pickled."""
        replay_file.save_replay(path, self.replay_buffer)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True, *, trust: bool = False) -> None:
        """Read a replay saved by NDQN or by SB3's DQN. Its n-step returns follow this model's `n_steps` and `gamma`.

        :param path: The file, with or without its suffix, or an open file
        :param truncate_last_traj: Whether the newest transition ends its episode, as the env will start afresh
        :param trust: Whether to run any code that the file holds
        """
        own_loop.keep_resumed_run(self, "load_replay_buffer")
        parts, wanted = self.parts, self._read(build.BufferSettings)
        is_ours = issubclass(self.replay_buffer_class or CompressedReplayBuffer, CompressedReplayBuffer)
        if is_ours:  # into a new one, as a bad file must leave the present one whole
            buffer = build.make_buffer(self._options, wanted, parts.actions, parts.masks, parts.actor.guides)
            replay_file.read_replay(path, cast(CompressedReplayBuffer, buffer), trust)
        else:
            buffer = replay_file.read_foreign_replay(path, self.env, truncate_last_traj, trust)
        buffer.device = self.device
        self.replay_buffer = buffer
        if truncate_last_traj and is_ours:
            self._replay().end_episodes()

    def _refuse_if_diverged(self) -> None:
        self._record_metrics()
        require_finite_weights(self.policy)

    def _excluded_save_params(self) -> list[str]:
        aliases = ["q_net", "q_net_target", "batch_norm_stats", "batch_norm_stats_target"]
        passing = ["_source", "_storing", "_background_checked", "_backend_told", "_own_loop", "_original"]
        in_parts = ["parts", "_own_plan", *auto.Chooser.MEMORY]
        return [*super()._excluded_save_params(), *aliases, "_has_actors", *passing, *in_parts]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


_DEFAULTS = {name: each.default for name, each in inspect.signature(NDQN).parameters.items()}
_STOCK_PREDICT = {"predict": NDQN.predict}
_STOCK_SAMPLE_ACTION = {"_sample_action": NDQN._sample_action}
_STOCK_SAMPLES = {
    kind.sample for kind in (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Tuple, spaces.Dict)
}
