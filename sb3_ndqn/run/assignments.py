"""Setting an option on a model that is already built: the value is checked, and then applies or is refused."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config import options as settings
from sb3_ndqn.config.values import OR_OFF, Range, check
from sb3_ndqn.networks.torch_private import uncompiled
from sb3_ndqn.persistence.saved_code import release_withheld, still_withheld
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run import build

Model = TypeVar("Model", bound=type[OffPolicyAlgorithm])
_Assign = Callable[[Any, str, Any], None]  # takes the model, the attribute's name and the value
_OF_THE_NETWORK = {*settings.NETWORK_OPTIONS, "policy_kwargs"}
_READ_AT_BUILD = {
    *("buffer_size", "prioritized", "sampler", "replay_buffer_class", "replay_buffer_kwargs"),
    *("bonus", "exploration", "exploration_repeat", "backend", "precision", "parallel", "compile"),
}
_OF_THE_UPDATE = {"loss", "extra_loss", "munchausen", "augment"}
_OF_THE_DECAY = {"exploration_fraction", "exploration_initial_eps", "exploration_final_eps"}


class _Assignment:
    """It has no `__get__`, so reading the attribute costs nothing extra, and `vars(model)` passes it by."""

    def __init__(self, name: str, assign: _Assign) -> None:
        self._name, self._assign = name, assign

    def __set__(self, model: object, value: object) -> None:
        if "parts" in vars(model):
            self._assign(model, self._name, value)
        else:
            vars(model)[self._name] = value

    def __delete__(self, model: object) -> None:
        del vars(model)[self._name]


def checking_assignments(model_class: Model) -> Model:
    """Decorate the model's class, so that an assignment to any of its options comes here."""
    handlers: dict[str, _Assign] = dict.fromkeys({*settings.OPTIONS, *_OF_THE_NETWORK, *_READ_AT_BUILD}, _assign_option)
    handlers |= {"policy": _assign_policy, "lr_schedule": _assign_rates, "exploration_schedule": _assign_decay}
    handlers |= {"seed": _assign_seed}
    for name, handler in handlers.items():
        setattr(model_class, name, _Assignment(name, handler))
    return model_class


def apply(model: Any, changes: Settings) -> None:
    """Make checked values the user's own settings, and rebuild what is derived from them."""
    vars(model).update(changes)
    model._chooser.leave_to_user(changes.keys())
    release_withheld(vars(model), changes)
    if "train_freq" in changes:
        model._convert_train_freq()
    if "learning_rate" in changes:
        model._setup_lr_schedule()
    if changes.keys() & _OF_THE_DECAY:
        model._setup_exploration_schedule()


def kept_by_buffer(buffer: object) -> set[str]:
    """Name the options that a `replay_buffer_class` of the user's has read once, or cannot apply."""
    if isinstance(buffer, CompressedReplayBuffer):
        return set()
    return {"n_steps", "reward_scale", "reward_clip"} | ({"gamma"} if hasattr(buffer, "gamma") else set())


def _assign_option(model: Any, name: str, value: Any) -> None:
    if name in settings.OPTIONS:
        value = check(settings.OPTIONS[name], name, value)
    _refuse_if_fixed(model, name, value)
    options: Any = vars(model) | {name: value}
    settings.check_together(options)
    if name in _OF_THE_UPDATE:
        settings.check_image_options(options, model.observation_space)
        build.check_update(options, model.parts)
    if name == "train_freq":
        settings.check_train_freq(value, model.n_envs)
    if name in _OF_THE_DECAY and options["exploration"]["kind"] == "epsilon":
        _require_no_epsilon(model, name)
    apply(model, {name: value})


def _refuse_if_fixed(model: Any, name: str, value: Any) -> None:
    present = vars(model)[name]
    if name in _OF_THE_NETWORK:
        if settings.shape_of(name, value) != settings.shape_of(name, present):
            raise ValueError(f"{name} shapes the network, so it cannot be changed. Pass it to NDQN for a new model.")
        return
    switches_average = name == "average_weights" and bool(value) != bool(present)
    is_fixed = switches_average or name in _READ_AT_BUILD or name in kept_by_buffer(model.replay_buffer)
    if is_fixed and value != present:
        raise ValueError(
            f"{name} cannot be changed to {value!r} once this model is built. Pass it to NDQN, or save the model and "
            f"open it with NDQN.load(path, env, {name}=...)."
        )


def _require_no_epsilon(model: Any, name: str) -> None:
    if model.epsilon is not None and "epsilon" not in model._chooser.chosen:
        raise ValueError(f"{name} would have no effect, as epsilon replaces it. Change epsilon, or set it to None.")


def _assign_policy(model: Any, name: str, policy: object) -> None:
    """`torch.compile` wraps only a policy's `forward`, which no DQN calls. The option `compile` is for the update."""
    vars(model)[name] = uncompiled(policy)


def _assign_seed(model: Any, name: str, seed: object) -> None:
    """A model reads its seed as it is built or loaded, so a new one must be applied here."""
    vars(model)[name] = check(Annotated[int, Range(0, 2**32 - 1), OR_OFF], name, seed)
    model.set_random_seed(model.seed)


def _assign_rates(model: Any, name: str, schedule: Callable[[float], float]) -> None:
    """Code for SB3 sets `lr_schedule` itself. Neither "auto" nor a schedule by steps may then replace it."""
    if model._is_auto or isinstance(model.learning_rate, tuple) or "learning_rate" in still_withheld(vars(model)):
        vars(model)["learning_rate"] = schedule
        model._chooser.leave_to_user({"learning_rate"})
    vars(model)[name] = model.parts.assigned_schedules[name] = schedule


def _assign_decay(model: Any, name: str, schedule: Callable[[float], float]) -> None:
    _require_no_epsilon(model, name)
    model._chooser.leave_to_user(_OF_THE_DECAY)
    vars(model)[name] = model.parts.assigned_schedules[name] = schedule
