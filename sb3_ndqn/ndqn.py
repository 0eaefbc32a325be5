"""The algorithm: SB3's contract and the arguments. The work is done by a Run, as docs/architecture.md shows."""

from collections.abc import Iterable
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsFloat, cast

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, Schedule, TrainFreq
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.acting.predictor import State
from sb3_ndqn.acting.weights import passing_changes_on
from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.arguments import documenting_options, noting_given
from sb3_ndqn.config.options import DEFAULT, DEFAULTS, OPTIONS
from sb3_ndqn.distributed.actors.crew import RayCrew, require_fit_for_actors
from sb3_ndqn.envs.adapters.adapting import AnyEnv, adapted, policy_for_layout
from sb3_ndqn.envs.adapters.playing import prepare_if_it_has_lives, prepare_unless_training
from sb3_ndqn.envs.adapters.spaces_only import SpacesOnly
from sb3_ndqn.envs.recipes.recipe import VecEnvClass
from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.learning.objective import ExtraLoss
from sb3_ndqn.logged.formats import LogSource
from sb3_ndqn.networks.losses import LossFunction
from sb3_ndqn.overrides import is_stock
from sb3_ndqn.persistence import loading, model_file, replay_file
from sb3_ndqn.persistence.atomic import PathOrFile
from sb3_ndqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, chooses_own_actions
from sb3_ndqn.run import attributes, auto, files, from_table, offline, online, own_loop
from sb3_ndqn.run.attributes import view
from sb3_ndqn.run.build import Site
from sb3_ndqn.run.choices import Choices
from sb3_ndqn.run.overridden import Overridden, has_own_sample, users_choice
from sb3_ndqn.run.progress import Progress
from sb3_ndqn.run.rollout import Rollout, Stepper
from sb3_ndqn.run.run import Run
from sb3_ndqn.spaces.checks import require_usable_spaces
from sb3_ndqn.spaces.observations import Observation
from sb3_ndqn.transition import Infos


@documenting_options
@attributes.checking_assignments
class NDQN(OffPolicyAlgorithm):
    """DQN with n-step returns, double targets and a dueling network, over a compressed replay.

    It takes every argument of SB3's DQN, with the same meaning, and the further options of the manual. An option that
    has settings also takes them as a dict, as in `prioritized={"alpha": 0.5}` or `head={"kind": "c51", "atoms": 21}`.
    A class or a function can be given by its import path.

    :param policy: A name or a class, as in DQN. Or "auto", which chooses the policy and every setting that you do not
        give, from the spaces and the budget.
    """

    policy: DQNPolicy
    given_arguments: set[str]
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    num_timesteps = view("position")
    exploration_rate = view("epsilon")
    start_time = view("call.start_time")
    ep_info_buffer = view("games")
    ep_success_buffer = view("successes")
    _n_calls = view("vector_steps")
    _n_updates = view("updates")
    _episode_num = view("episodes")
    _last_obs = view("obs")
    _last_original_obs = view("raw_obs")
    _num_timesteps_at_start = view("call.first")
    _total_timesteps = view("online.end")
    _current_progress_remaining = view("call.remaining")
    _logger = view("call.logger")

    @noting_given
    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: AnyEnv | str | None,
        learning_rate: float | Schedule | dict[int, float] = DEFAULTS["learning_rate"],
        buffer_size: int = DEFAULTS["buffer_size"],
        learning_starts: int = DEFAULTS["learning_starts"],
        batch_size: int = DEFAULTS["batch_size"],
        tau: float = DEFAULTS["tau"],
        gamma: float = DEFAULTS["gamma"],
        train_freq: int | tuple[int, str] = DEFAULTS["train_freq"],
        gradient_steps: int = DEFAULTS["gradient_steps"],
        replay_buffer_class: type[ReplayBuffer] | None = DEFAULTS["replay_buffer_class"],
        replay_buffer_kwargs: Settings | None = DEFAULTS["replay_buffer_kwargs"],
        optimize_memory_usage: bool = DEFAULTS["optimize_memory_usage"],
        n_steps: int = DEFAULTS["n_steps"],
        target_update_interval: int = DEFAULTS["target_update_interval"],
        exploration_fraction: float = DEFAULTS["exploration_fraction"],
        exploration_initial_eps: float = DEFAULTS["exploration_initial_eps"],
        exploration_final_eps: float = DEFAULTS["exploration_final_eps"],
        max_grad_norm: float = DEFAULTS["max_grad_norm"],
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Settings | None = DEFAULTS["policy_kwargs"],
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = DEFAULTS["double"],
        dueling: bool = DEFAULTS["dueling"],
        loss: str | LossFunction = DEFAULTS["loss"],
        huber_delta: float = DEFAULTS["huber_delta"],
        precision: str = DEFAULTS["precision"],
        exploration_repeat: int = DEFAULTS["exploration_repeat"],
        parallel: bool = DEFAULTS["parallel"],
        compile: bool = DEFAULTS["compile"],
        torso: str | type | Settings | None = DEFAULTS["torso"],
        downscale: int = DEFAULTS["downscale"],
        center_frames: bool = DEFAULTS["center_frames"],
        head: str | type | Settings = DEFAULTS["head"],
        prioritized: bool | Settings = DEFAULTS["prioritized"],
        noisy: bool | Settings = DEFAULTS["noisy"],
        munchausen: bool | Settings = DEFAULTS["munchausen"],
        augment: bool | Settings = DEFAULTS["augment"],
        ensemble: int | Settings = DEFAULTS["ensemble"],
        bonus: str | Settings | None = DEFAULTS["bonus"],
        exploration: str | Settings = DEFAULTS["exploration"],
        epsilon: float | dict[int, float] | None = DEFAULTS["epsilon"],
        reward_scale: float = DEFAULTS["reward_scale"],
        reward_clip: float | None = DEFAULTS["reward_clip"],
        extra_loss: str | ExtraLoss | None = DEFAULTS["extra_loss"],
        sampler: str | type | Settings | None = DEFAULTS["sampler"],
        backend: str = DEFAULTS["backend"],
        autoscale: bool = DEFAULTS["autoscale"],
        cell_codes: bool = DEFAULTS["cell_codes"],
        conservative: float = DEFAULTS["conservative"],
        imitation: float = DEFAULTS["imitation"],
        wait_for_rewards: int = DEFAULTS["wait_for_rewards"],
        recurrent: bool | Settings = DEFAULTS["recurrent"],
        average_weights: int = DEFAULTS["average_weights"],
        actors: int | Settings = DEFAULTS["actors"],
        branches: bool | str = DEFAULTS["branches"],
        bins: int = DEFAULTS["bins"],
        weight_decay: float = DEFAULTS["weight_decay"],
    ) -> None:
        options = {name: value for name, value in locals().items() if name in OPTIONS}
        if env is not None:
            env = adapted(maybe_make_env(env, verbose))  # type: ignore[arg-type]
            policy = policy_for_layout(policy, env)
            require_usable_spaces(env.observation_space, env.action_space)  # before SB3 trips over them
        self.training_progress = Progress()
        self._choices = Choices(policy == auto.NAME, vars(self).pop("given_arguments"))
        super().__init__(
            auto.resolved(policy, env),
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            sde_support=False,
            support_multi_env=True,
        )
        for name, value in options.items():
            setattr(self, name, {} if value is None and name.endswith("_kwargs") else value)
        if _init_setup_model:
            self._setup_model()
            self._require_trainable()

    # Building

    def _setup_model(self) -> None:
        earlier = vars(self).pop("training_run", None)
        saved = earlier.saved_state() if earlier else vars(self).pop("_parts", {})
        attributes.take_up_counters(self)
        config = DEFAULT.changed(**{name: getattr(self, name) for name in OPTIONS})
        if not saved:
            config = self._choices.for_new_model(config, Site.of(self))
        super().set_random_seed(self.seed)
        self.training_run = run = Run(config, Site.of(self), self.training_progress, self._choices, RayCrew(), saved)
        run.withheld = earlier.withheld if earlier else {}
        attributes.configure(self, config)
        attributes.show_parts(self)
        run.schedules.set_up = methodcaller("_setup_lr_schedule")
        attributes.set_up_rates(self)
        online.warn_of_odd_syncs(run)

    def _setup_lr_schedule(self) -> None:
        attributes.configure(self, self.training_run.config, assigned={"learning_rate"})

    def _require_trainable(self) -> None:
        """Refuse what only training minds. A model that is loaded to predict need not pass this."""
        self.training_run.require_trainable(self.policy)
        self.training_run.require_fit_envs()
        require_fit_for_actors(self.training_run, self._has_own_choice() or not is_stock(self, _STOCK_SAMPLE_ACTION))

    @staticmethod
    def _wrap_env(env: AnyEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        wrapped = OffPolicyAlgorithm._wrap_env(adapted(env), verbose, monitor_wrapper)
        prepare_if_it_has_lives(wrapped)
        return wrapped

    def get_env(self) -> VecEnv | None:
        """The training env. Outside `learn`, its observations bring their action masks to `predict`."""
        if self.env is not None and self.training_run.masks.source is not None:
            prepare_unless_training(self.env)
        return self.env

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self.training_run.seed(np.random.randint(2**31))

    @property
    def backend_in_use(self) -> str:
        """What computes the updates as things stand: "native" or "torch"."""
        return self.training_run.backend

    # Training on an env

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
        :param log_interval: The episodes between two entries of the log. A step of all envs makes at most one.
        :param tb_log_name: The name of the run's TensorBoard folder
        :param reset_num_timesteps: Whether to count from step 0 again. Pass False to go on with an earlier run.
        :param progress_bar: Whether to show one
        """
        run = self.training_run
        own_loop.hand_over_to_learn(run)
        with run.running():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            while run.progress.steps < total_timesteps:
                rollout = self.collect_rollouts(
                    cast(VecEnv, self.env),
                    callback=callback,
                    train_freq=run.config.train_freq,
                    replay_buffer=run.replay_buffer,
                    action_noise=self.action_noise,
                    learning_starts=run.warm_up,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                run.update_if_due(rollout.episode_timesteps, self.train)
            callback.on_training_end()
        run.learner.log_metrics()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._require_trainable()
        as_sb3 = super()._setup_learn
        return online.set_up(self, as_sb3, total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        # This comes after the reset, which shows masks in infos, and before a callback restores a snapshot.
        self.training_run.play_on(cast(VecEnv, self.env))
        return super()._init_callback(callback, progress_bar)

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
        rollout = Rollout(self, self._stepper(), callback, train_freq, log_interval)
        return rollout.collect(env, replay_buffer, learning_starts)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        attributes.read_unassigned_changes(self)
        self.training_run.require_trainable(self.policy)
        self.training_run.train(gradient_steps, batch_size, self._update_learning_rate)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        self.training_run.schedules.catch_up()
        super()._update_learning_rate(optimizers)

    def dump_logs(self) -> None:
        self.training_run.record_for_log()
        super().dump_logs()

    # The parts of a step that SB3's users override. Unless one is overridden, the Run takes the step directly.

    def _stepper(self) -> Stepper:
        if is_stock(self, _STOCK_STEP) and not self._has_own_choice():
            return self.training_run
        return Overridden(self.training_run, *(getattr(self, name) for name in _STOCK_STEP))

    def _has_own_choice(self) -> bool:
        has_own_predict = not is_stock(self, _STOCK_PREDICT) or chooses_own_actions(self.policy)
        return has_own_predict or has_own_sample(self.action_space)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self._has_own_choice():
            return self.training_run.act(learning_starts)
        return users_choice(self.training_run, partial(super()._sample_action, learning_starts, action_noise, n_envs))

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        self.training_run.store(buffer_action, Outcome(new_obs, reward, dones, infos), replay_buffer)

    def _on_step(self) -> None:
        self.training_run.advance()

    # Training in the user's own loop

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
        """Make a model without an env, to train with `act` and `observe`, or on logged data.

        :param total_timesteps: The length of the run, which begins at the first `act`. Schedules go by it.
        :param callback: As in `learn`. If it has a `SnapshotCallback` that resumes, the restored model is returned.
        :param log_interval: As in `learn`
        :param options: Any other arguments of NDQN
        """
        plan = own_loop.make_plan(total_timesteps, log_interval)
        model = cls(policy, SpacesOnly(observation_space, action_space), **options)
        model.training_run.budget.own_loop = plan
        model._own_loop(callback).take_up_earlier_run()
        return model

    def act(self, obs: object, action_masks: ArrayLike | None = None) -> Any:
        """Choose an action in your own loop, exploring as `learn` would. Report its outcome with `observe`.

        :param obs: One observation. It is copied.
        :param action_masks: A flag for each action, true where it is legal
        :return: An int for a Discrete space, and otherwise a value of the action space
        """
        return self._own_loop().act(obs, action_masks)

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
        return self._own_loop().observe(next_obs, reward, terminated, truncated, action_masks, action)

    def _own_loop(self, callback: MaybeCallback = None) -> own_loop.OwnLoop:
        loop = self.training_run.own_loop
        is_open = loop is not None and loop.source.env is self.env
        return loop if loop and is_open else own_loop.OwnLoop(self, self._setup_learn, self._stepper, callback)

    # Training on logged data

    from_data: ClassVar[Any] = classmethod(from_table.from_data)
    estimate_return = from_table.estimate_return

    def add_data(self, source: LogSource, demonstrations: bool = False) -> Self:
        """Put logged transitions into the replay, and return the model. They count towards `learning_starts`.

        :param source: What `read_table` returns, a local Minari dataset or its id, the path of an .npz, or a dict. The
            last two have the keys observations, actions, rewards, next_observations, terminations and truncations, and
            may have action_masks and next_action_masks.
        :param demonstrations: Whether they are an expert's, to be imitated and never overwritten
        :raises ValueError: For bad data, naming the row. Nothing is stored then.
        """
        files.add_data(self.training_run, source, demonstrations)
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
        new_log = partial(configure_logger, self.verbose, self.tensorboard_log, tb_log_name)
        open_log = (lambda: self.logger) if self._custom_logger else new_log
        offline.learn(self, updates, callback, log_interval, open_log, progress_bar)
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
        predictor, observation = self.training_run.ready_to_predict(observation)
        epsilon = None if deterministic else self.exploration_rate
        is_own = chooses_own_actions(self.policy)
        return predictor.predict(observation, state, episode_start, action_masks, epsilon, is_own)

    def q_values(
        self, observation: Observation, state: State = None, episode_start: np.ndarray | None = None
    ) -> np.ndarray:
        """Return float32 Q-values: [actions] for one observation, [batch, actions] for a batch.

        For a `recurrent` model, pass the `state` and `episode_start` that `predict` gets with this observation.
        """
        predictor, observation = self.training_run.ready_to_predict(observation)
        return predictor.q_values(observation, state, episode_start)

    def value_and_advantages(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of the Q-values, and how far each lies above it: a dueling network's two streams."""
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
        self.training_run.record.update(self.env)
        return self.training_run.record.make_env(n_envs, seed, vec_env_cls, **env_kwargs)

    # Saving and loading

    def get_parameters(self) -> dict[str, dict]:
        """Return the state dicts of the networks and of the optimiser, as "policy" and "policy.optimizer"."""
        self.training_run.wait()
        return super().get_parameters()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights into this model, and leave its settings as they are. For DQN's, build it with `dueling=False`.

        :param load_path_or_dict: A model's zip, or a dict as `get_parameters` returns it
        :param exact_match: Whether all weights and the optimiser must be there. If not, those that are get loaded.
        :param device: Where a zip's tensors are read to
        """
        run, names = self.training_run, self._get_torch_save_params()[0]
        parameters, mask_source = files.checked_parameters(run, load_path_or_dict, exact_match, device, names)
        with passing_changes_on(self.policy):
            super().set_parameters(parameters, exact_match, device)
        files.note_new_weights(run, mask_source)

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write SB3's zip. A save that fails, or whose weights have diverged, leaves the old file as it was."""
        self.training_run.refuse_if_diverged(self.policy)
        self.training_run.record.update(self.env)
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ())
        model_file.save_model(self, path, attributes.for_zip(self), left_out, *self._get_torch_save_params())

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
        builder = loading.Builder(cls, cls._wrap_env, cls._setup_model, cls._get_torch_save_params)
        return loading.load_model(builder, path, request)

    def save_weights(self, path: str | Path) -> None:
        """Write the Q-network alone as safetensors, which holds no pickle and so is safe to take from a stranger."""
        files.save_weights(self.training_run, self.policy, path)

    def load_weights(self, path: str | Path) -> None:
        """Read a file of `save_weights` into all the policy's networks. The spaces and network must match."""
        files.load_weights(self.training_run, self.policy, path)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Write the replay, still compressed. Only a `replay_buffer_class` of the user's is pickled."""
        replay_file.save_replay(path, self.replay_buffer)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True, *, trust: bool = False) -> None:
        """Read a replay saved by NDQN or by SB3's DQN. Its n-step returns follow this model's `n_steps` and `gamma`.

        :param path: The file, with or without its suffix, or an open file
        :param truncate_last_traj: Whether the newest transition ends its episode, as the env will start afresh
        :param trust: Whether to run any code that the file holds
        """
        self.replay_buffer = files.read_replay(self.training_run, Site.of(self), path, truncate_last_traj, trust)

    def _excluded_save_params(self) -> list[str]:
        aliases = ["q_net", "q_net_target", "batch_norm_stats", "batch_norm_stats_target"]
        return [*super()._excluded_save_params(), *aliases, "training_run", "training_progress", "_choices"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


_STOCK_PREDICT = {"predict": NDQN.predict}
_STOCK_SAMPLE_ACTION = {"_sample_action": NDQN._sample_action}
_STOCK_STEP = {f"_{name}": getattr(NDQN, f"_{name}") for name in Overridden._fields[1:]}
