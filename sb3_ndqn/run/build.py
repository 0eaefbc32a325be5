"""The wiring: from checked options and spaces to the parts of a model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.acting.actor import Actor
from sb3_ndqn.acting.guides import LLL, Bootstrap, CountBonus, EValueBonus, Guide
from sb3_ndqn.acting.recurrent import RecurrentActor
from sb3_ndqn.config.extensions import imported, is_own, settings_of
from sb3_ndqn.config.options import Config
from sb3_ndqn.learning.averaging import Averager
from sb3_ndqn.learning.learner import Learner, UpdateRule
from sb3_ndqn.learning.metrics import Metrics
from sb3_ndqn.learning.objective import Objective
from sb3_ndqn.learning.optimizer import fuse
from sb3_ndqn.learning.phases import PhaseClock
from sb3_ndqn.learning.probes import probe_objective
from sb3_ndqn.learning.recurrent_learner import RecurrentLearner
from sb3_ndqn.learning.runners import InlineRunner, LaggingRunner, ParallelRunner
from sb3_ndqn.learning.torch_learner import TorchLearner, TorchSettings
from sb3_ndqn.learning.trainer import Trainer
from sb3_ndqn.native.learner import NativeLearner
from sb3_ndqn.networks.cell_codes import is_grid
from sb3_ndqn.networks.losses import TDLoss
from sb3_ndqn.networks.network import as_network
from sb3_ndqn.networks.q_network import state_width
from sb3_ndqn.networks.torch_private import q_net_of
from sb3_ndqn.persistence.replay_file import check_sampler
from sb3_ndqn.replay import making
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.images import shrunk_space
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import by_key


class Site(NamedTuple):
    """What a Run is built on: the model's attributes of the same names."""

    observation_space: spaces.Space
    action_space: spaces.Space
    policy_class: type[BasePolicy]
    device: th.device
    n_envs: int
    env: VecEnv | None
    replay_buffer: ReplayBuffer | None

    @classmethod
    def of(cls, model: object) -> "Site":
        return cls(*(getattr(model, name) for name in cls._fields))


def make_trainer(
    config: Config, policy: DQNPolicy, actions: Actions, masks: Masks, metrics: Metrics, clock: PhaseClock
) -> Trainer:
    _probe_update(config, policy, actions, masks)
    fuse(policy.optimizer, policy.optimizer_kwargs)
    learner = _make_learner(config, policy, metrics, clock)
    averager = Averager(policy) if config.average_weights else None
    return Trainer(learner, _make_runner(config, learner, policy.device), averager, clock)


def make_actor(
    config: Config, policy: DQNPolicy, learner: Learner, actions: Actions, guides: list[Guide], n_envs: int
) -> Actor:
    exploring = actions, n_envs, config.exploration_repeat, guides
    if isinstance(learner, RecurrentLearner):
        return RecurrentActor(learner.acting.step, state_width(policy.q_net), *exploring)
    return Actor(learner.acting_values, *exploring)


def check_update(config: Config, policy: DQNPolicy, learner: Learner, actions: Actions, masks: Masks) -> None:
    """Refuse options under which this learner could not take an update, as its building would have."""
    _probe_update(config, policy, actions, masks)
    _require_backend(config, policy, learner)


def _probe_update(config: Config, policy: DQNPolicy, actions: Actions, masks: Masks) -> None:
    space = shrunk_space(policy.observation_space, config.downscale)
    probe_objective(make_rule(config, policy).objective, space, actions.count, masks.apply, policy.device)


def _make_runner(config: Config, learner: Learner, device: th.device) -> InlineRunner:
    if config.parallel:
        return ParallelRunner(learner)
    return LaggingRunner() if device.type == "cuda" else InlineRunner()


def _make_learner(config: Config, policy: DQNPolicy, metrics: Metrics, clock: PhaseClock) -> Learner:
    against = {
        "backend is 'torch'": config.backend == "torch",
        f"the device is {policy.device}": policy.device.type != "cpu",
        "precision is 'bf16'": config.precision == "bf16",
        "compile is on": config.compile,
        "the kernels lack recurrent": config.recurrent,
    }
    reason = next((reason for reason, holds in against.items() if holds), "")
    settings = TorchSettings(config.precision, config.compile, config.parallel, config.downscale, reason)
    on_torch = (RecurrentLearner if config.recurrent else TorchLearner)(policy, settings, metrics, clock)
    learner = on_torch if reason else NativeLearner(policy, on_torch, metrics, clock)
    _require_backend(config, policy, learner)
    return learner


def _require_backend(config: Config, policy: DQNPolicy, learner: Learner) -> None:
    if (why_torch := learner.why_torch(make_rule(config, policy))) is not None and config.backend == "native":
        raise ValueError(f"backend='native' cannot be used, as {why_torch}. Change that, or set backend='auto'.")


def make_rule(config: Config, policy: DQNPolicy) -> UpdateRule:
    network, loss = as_network(q_net_of(policy)), config.loss
    td_loss = TDLoss(imported("loss", loss) if is_own(loss) else loss, config.huber_delta)
    extra_loss = imported("extra_loss", config.extra_loss)
    terms = config.munchausen, extra_loss, config.conservative, config.imitation
    objective = Objective(network.head, network.heads, config.double, td_loss, *terms, network.units)
    return UpdateRule(objective, config.max_grad_norm, config.augment)


def make_guides(config: Config, space: spaces.Space, actions: int) -> list[Guide]:
    """In the order in which they steer."""
    guides, ensemble, exploration, bonus = list[Guide](), config.ensemble, config.exploration, config.bonus
    if isinstance(ensemble, Mapping):
        guides.append(Bootstrap(ensemble["heads"], ensemble["mask_probability"]))
    if exploration["kind"] == "lll":
        guides.append(LLL(space, actions, **settings_of(exploration)))
    if bonus is not None and bonus["kind"] == "counts":
        guides.append(CountBonus(space, **settings_of(bonus)))
    elif bonus is not None:
        guides.append(EValueBonus(space, actions, **settings_of(bonus)))
    return guides


def make_buffer(config: Config, site: Site, actions: Actions, masks: Masks, guides: list[Guide]) -> ReplayBuffer:
    if config.sampler is not None:
        check_sampler(making.make_sampler(config))
    notes = {name: column for guide in guides for name, column in guide.columns().items()}
    both = site.observation_space, actions.flat
    buffer = making.make_buffer(config, notes, both, site.device, site.n_envs, site.env)
    if isinstance(buffer, CompressedReplayBuffer):
        buffer.masks = masks
    return buffer


def check_cell_codes(config: Config, normalizer: VecNormalize | None) -> None:
    if config.cell_codes and normalizer is not None and normalizer.norm_obs:
        parts = by_key(normalizer.venv.observation_space)
        if any(is_grid(parts[key]) for key in by_key(normalizer.obs_rms)):
            raise ValueError(
                "VecNormalize would turn a grid's codes into fractions. Drop it or cell_codes, or leave the grid "
                "out of norm_obs_keys."
            )
