"""The wiring: from checked options and spaces to the parts of a model."""

import inspect
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ndqn.acting.actor import Actor
from sb3_ndqn.acting.guides import LLL, Bootstrap, CountBonus, EValueBonus, Guide
from sb3_ndqn.acting.predictor import Predictor
from sb3_ndqn.acting.recurrent import RecurrentActor
from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.extensions import imported, is_own, settings_of
from sb3_ndqn.config.options import Options
from sb3_ndqn.envs.adapters.realign import Realigner
from sb3_ndqn.envs.recipes.record import EnvRecord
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
from sb3_ndqn.persistence.archive import read_archive, write_archive
from sb3_ndqn.replay.buffer import CompressedReplayBuffer, mask_notes
from sb3_ndqn.replay.own_sampler import own_sampler, probe_sampler
from sb3_ndqn.replay.replay import Replay, as_replay, refuse_foreign
from sb3_ndqn.replay.rewards import RewardShaping
from sb3_ndqn.replay.samplers import PrioritizedSampler, Sampler
from sb3_ndqn.replay.sequences import STATE_NOTE, in_sequences
from sb3_ndqn.run.health import Health
from sb3_ndqn.run.pacer import Pacer
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.images import shrunk_space
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import by_key

# The attributes that a zip keeps of each part.
_SAVED = {
    "pacer": ("calls", "paused_until", "horizon", "keeps_schedules", "final_step", "rewards_seen", "waited"),
    "masks": ("has_method", "in_info", "by_state", "width"),
    "metrics": ("last",),
    "record": ("recipe", "origin", "layout_data", "normalization"),
}


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


@dataclass
class Parts:
    """What a model is made of, beside the policy, the replay buffer and the env, which SB3 has it hold itself."""

    policy: DQNPolicy  # the one that they train
    actions: Actions
    masks: Masks
    actor: Actor
    predictor: Predictor
    trainer: Trainer
    metrics: Metrics
    clock: PhaseClock
    record: EnvRecord
    pacer: Pacer = field(default_factory=Pacer)
    realigner: Realigner = field(default_factory=Realigner)
    health: Health = field(default_factory=Health)
    until_learn_ends: ExitStack = field(default_factory=ExitStack)  # what callbacks must undo even after an error
    while_waiting: list[Callable[[], None]] = field(default_factory=list)  # called between steps, if those are late
    assigned_schedules: Settings = field(default_factory=dict)  # the last that the user set, by attribute

    def stateful(self) -> dict[str, Stateful]:
        """Those that a snapshot keeps."""
        return {name: getattr(self, name) for name in ("actor", "trainer", "pacer", "metrics", "masks", "health")}

    def saved_state(self) -> StateDict:
        """Return what a zip keeps of them, as one state for each part."""
        state = {part: {name: getattr(getattr(self, part), name) for name in names} for part, names in _SAVED.items()}
        return state | {"actor": {"guides": self.actor.state_dict()["guides"]}}

    def load_saved_state(self, state: StateDict) -> None:
        """Load all but the masks, which the other parts need before they are built."""
        for part in _SAVED.keys() - {"masks"}:
            load_saved_part(getattr(self, part), state, part)
        self.actor.load_state_dict(self.actor.state_dict() | {"guides": state["actor"]["guides"]})

    def seed(self, seed: int, buffer: ReplayBuffer | None) -> None:
        """Training has generators of its own, so that evaluating on the way does not change it."""
        exploration_rng, replay_rng, self.trainer.rng = np.random.default_rng(seed).spawn(3)
        self.actor.seed(exploration_rng)
        if isinstance(buffer, CompressedReplayBuffer):
            buffer.rng = replay_rng


def load_saved_part(part: object, state: StateDict, part_name: str) -> None:
    for name in _SAVED[part_name]:
        setattr(part, name, state[part_name][name])


def make_parts(
    options: Options, policy: DQNPolicy, actions: Actions, masks: Masks, guides: list[Guide], n_envs: int
) -> Parts:
    _probe_update(options, policy, actions, masks)
    fuse(policy.optimizer, policy.optimizer_kwargs)
    metrics, clock = Metrics(), PhaseClock()
    record = EnvRecord(policy.observation_space, actions.space)
    learner = _make_learner(options, policy, metrics, clock)
    averager = Averager(policy) if options["average_weights"] else None
    trainer = Trainer(learner, _make_runner(options, learner, policy.device), averager, clock)
    exploring = actions, n_envs, options["exploration_repeat"], guides
    if isinstance(learner, RecurrentLearner):
        actor: Actor = RecurrentActor(learner.acting.step, state_width(policy.q_net), *exploring)
    else:
        actor = Actor(learner.acting_values, *exploring)
    predictor = Predictor(actions, masks, learner.quick_values)
    return Parts(policy, actions, masks, actor, predictor, trainer, metrics, clock, record)


def check_update(options: Options, parts: Parts) -> None:
    """Refuse options under which these parts could not take an update, as their building would have."""
    parts.trainer.runner.wait()
    _probe_update(options, parts.policy, parts.actions, parts.masks)
    _require_backend(options, parts.policy, parts.trainer.learner)


def _probe_update(options: Options, policy: DQNPolicy, actions: Actions, masks: Masks) -> None:
    space = shrunk_space(policy.observation_space, options["downscale"])
    probe_objective(make_rule(options, policy).objective, space, actions.count, masks.apply, policy.device)


def _make_runner(options: Options, learner: Learner, device: th.device) -> InlineRunner:
    if options["parallel"]:
        return ParallelRunner(learner)
    return LaggingRunner() if device.type == "cuda" else InlineRunner()


def _make_learner(options: Options, policy: DQNPolicy, metrics: Metrics, clock: PhaseClock) -> Learner:
    against = {
        "backend is 'torch'": options["backend"] == "torch",
        f"the device is {policy.device}": policy.device.type != "cpu",
        "precision is 'bf16'": options["precision"] == "bf16",
        "compile is on": options["compile"],
        "the kernels lack recurrent": options["recurrent"],
    }
    reason = next((reason for reason, holds in against.items() if holds), "")
    settings = TorchSettings(
        options["precision"], options["compile"], options["parallel"], options["downscale"], reason
    )
    on_torch = (RecurrentLearner if options["recurrent"] else TorchLearner)(policy, settings, metrics, clock)
    learner = on_torch if reason else NativeLearner(policy, on_torch, metrics, clock)
    _require_backend(options, policy, learner)
    return learner


def _require_backend(options: Options, policy: DQNPolicy, learner: Learner) -> None:
    if (why_torch := learner.why_torch(make_rule(options, policy))) is not None and options["backend"] == "native":
        raise ValueError(f"backend='native' cannot be used, as {why_torch}. Change that, or set backend='auto'.")


def make_rule(options: Options, policy: DQNPolicy) -> UpdateRule:
    network, loss = as_network(q_net_of(policy)), options["loss"]
    td_loss = TDLoss(imported("loss", loss) if is_own(loss) else loss, options["huber_delta"])
    extra_loss = imported("extra_loss", options["extra_loss"])
    terms = options["munchausen"], extra_loss, options["conservative"], options["imitation"]
    objective = Objective(network.head, network.heads, options["double"], td_loss, *terms, network.units)
    return UpdateRule(objective, options["max_grad_norm"], options["augment"])


def make_guides(options: Options, space: spaces.Space, actions: int) -> list[Guide]:
    """In the order in which they steer."""
    guides, ensemble, exploration, bonus = list[Guide](), options["ensemble"], options["exploration"], options["bonus"]
    if isinstance(ensemble, Mapping):
        guides.append(Bootstrap(ensemble["heads"], ensemble["mask_probability"]))
    if exploration["kind"] == "lll":
        guides.append(LLL(space, actions, **settings_of(exploration)))
    if bonus is not None and bonus["kind"] == "counts":
        guides.append(CountBonus(space, **settings_of(bonus)))
    elif bonus is not None:
        guides.append(EValueBonus(space, actions, **settings_of(bonus)))
    return guides


class BufferSettings(NamedTuple):
    """The model's attributes of the same names."""

    replay_buffer_class: type[ReplayBuffer] | None
    replay_buffer_kwargs: Settings
    optimize_memory_usage: bool
    observation_space: spaces.Space
    device: th.device
    n_envs: int
    env: VecEnv | None


def make_buffer(
    options: Options, settings: BufferSettings, actions: Actions, masks: Masks, guides: list[Guide]
) -> ReplayBuffer:
    buffer_class = settings.replay_buffer_class or CompressedReplayBuffer
    kwargs = dict(settings.replay_buffer_kwargs)
    returns = {"n_steps": options["n_steps"], "gamma": options["gamma"]}
    notes = {name: column for guide in guides for name, column in guide.columns().items()}
    notes |= mask_notes(actions) if masks.apply else {}
    if recurrent := options["recurrent"]:
        notes[STATE_NOTE] = (2 * recurrent["size"],), np.float16
    shaping, sampler = RewardShaping(options["reward_scale"], options["reward_clip"]), _make_sampler(options)
    if issubclass(buffer_class, CompressedReplayBuffer):
        if sampler is not None and "sampler" in kwargs:
            raise ValueError(
                "replay_buffer_kwargs has a sampler, which prioritized or sampler would replace. Drop one."
            )
        kwargs |= returns | {"downscale": options["downscale"], "notes": notes, "shaping": shaping}
        kwargs |= {} if sampler is None else {"sampler": sampler}
    elif sampler is not None:
        raise ValueError(
            f"{buffer_class.__name__} keeps no priorities, and takes no sampler. Drop replay_buffer_class, or "
            f"{'prioritized' if options['prioritized'] else 'sampler'}."
        )
    elif notes or shaping != RewardShaping():
        refuse_foreign(buffer_class, "bonus, reward_scale, reward_clip, recurrent, action masks or an ensemble's masks")
    elif any(returns.keys() <= inspect.signature(base).parameters.keys() for base in buffer_class.__mro__[:-1]):
        kwargs = returns | kwargs
    elif options["n_steps"] > 1:
        warnings.warn(
            f"{buffer_class.__name__} cannot build n-step returns, so n_steps={options['n_steps']} is ignored and one "
            "step is used. Pass n_steps=1 to silence this.",
            stacklevel=2,
        )
    if issubclass(buffer_class, HerReplayBuffer):
        assert settings.env is not None, "You must pass an environment when using `HerReplayBuffer`"
        kwargs["env"] = settings.env
    buffer = buffer_class(
        options["buffer_size"],
        settings.observation_space,
        actions.flat,
        device=settings.device,
        n_envs=settings.n_envs,
        optimize_memory_usage=settings.optimize_memory_usage,
        **kwargs,
    )
    if isinstance(buffer, CompressedReplayBuffer):
        buffer.masks = masks
        if sampler is not None and buffer.sampler is not sampler:
            raise ValueError(
                f"{buffer_class.__name__} sets a sampler of its own, so prioritized or sampler would have no effect. "
                "Drop one."
            )
    return buffer


def make_replay(options: Options, buffer: ReplayBuffer, actions: Actions, normalizer: VecNormalize | None) -> Replay:
    steps = as_replay(buffer, actions, normalizer)
    return in_sequences(steps, options["recurrent"]) if options["recurrent"] else steps


def holder_of_data(buffer: ReplayBuffer) -> ReplayBuffer | None:
    """The buffer itself, or while that is empty its demonstrations."""
    return buffer if buffer.size() else getattr(buffer, "demonstrations", None)


def check_cell_codes(options: Options, normalizer: VecNormalize | None) -> None:
    if options["cell_codes"] and normalizer is not None and normalizer.norm_obs:
        parts = by_key(normalizer.venv.observation_space)
        if any(is_grid(parts[key]) for key in by_key(normalizer.obs_rms)):
            raise ValueError(
                "VecNormalize would turn a grid's codes into fractions. Drop it or cell_codes, or leave the grid "
                "out of norm_obs_keys."
            )


def _make_sampler(options: Options) -> Sampler | None:
    if options["prioritized"]:
        return PrioritizedSampler(**options["prioritized"])
    if options["sampler"] is None:
        return None
    probe_sampler(spare := own_sampler(options["sampler"]))
    try:
        write_archive(file := io.BytesIO(), "replay", 1, {"state": spare.state_dict()})
        read_archive(file, "It", "replay", 1)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The state of sampler cannot be saved ({error}). Keep it in numbers, text, arrays, lists and plain dicts, "
            "or give the class a state_dict and a load_state_dict that convert it."
        ) from error
    return own_sampler(options["sampler"])
