"""The model's attributes, by which SB3 and its users read and steer the Run.

An option is a plain attribute that mirrors the Config. An assignment is checked, and then applies or is refused.
So is an edit within an option's dict of settings, once training or saving next reads the options.
"""

from collections.abc import Callable, Collection
from copy import copy
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, Protocol, TypeVar

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_parameters_by_name

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config.options import CHANGES, OPTIONS, Config, shape_of
from sb3_ndqn.config.values import OR_OFF, Range, check
from sb3_ndqn.networks.torch_private import uncompiled
from sb3_ndqn.overrides import replaced
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run.pacer import OF_THE_DECAY
from sb3_ndqn.run.run import Run

T = TypeVar("T", bound=type)


class Model(Protocol):
    """What the drivers of a Run may use of NDQN. They call its methods where a subclass may override them."""

    training_run: Run

    def train(self, gradient_steps: int, batch_size: int) -> None: ...

    def dump_logs(self) -> None: ...

    def set_env(self, env: Any) -> None: ...

    def set_random_seed(self, seed: int | None) -> None: ...


class View(property):
    """An attribute of SB3's that stands for a counter of the model's Progress, such as "call.first"."""

    def __init__(self, path: str) -> None:
        self.read = attrgetter(path)
        owner, _, name = f"training_progress.{path}".rpartition(".")
        super().__init__(
            attrgetter(f"{owner}.{name}"),
            lambda model, value: setattr(attrgetter(owner)(model), name, value),
            lambda model: None,  # `mock.patch.object` deletes an attribute before it puts the old value back
        )


def view(path: str) -> Any:
    return View(path)


@cache
def views_of(model_class: type) -> dict[str, View]:
    declared = (pair for base in model_class.__mro__ for pair in vars(base).items())
    return {name: each for name, each in declared if isinstance(each, View)}


def for_zip(model: Model) -> Settings:
    """Return the model's attributes with its counters. Also during `learn_offline`, those are the ones of `learn`."""
    run = model.training_run
    read_again(model, run.dict_options)
    online = copy(run.progress)
    online.call = online.online
    counters = {name: each.read(online) for name, each in views_of(type(model)).items() if name != "_logger"}
    return vars(model) | counters | {"_parts": run.saved_state()}


def take_up_counters(model: Model) -> None:
    """Move into the Progress the counters that a load has left among the model's attributes."""
    for name, counter in views_of(type(model)).items():
        if getattr(type(model), name) is not counter:
            raise TypeError(
                f"{type(model).__name__} redefines {name}, which training would pass over. Assign it in a callback "
                "instead, or for exploration set exploration_schedule."
            )
        if name in vars(model):
            setattr(model, name, vars(model).pop(name))


def configure(model: Model, config: Config, assigned: Collection[str] = ()) -> None:
    """Give the model's Run another Config, and show its values as the model's attributes."""
    run = model.training_run
    shown, before, now = vars(model), vars(run.config), vars(config)
    # The user may hold one of these dicts, or have made an edit in it that is yet to be read.
    unchanged = {name for name in run.dict_options if now[name] == before[name] and name not in assigned}
    kept = {name: shown[name] for name in run.dict_options if name in unchanged or shown[name] == now[name]}
    run.configure(config, assigned)
    run.dict_options = [name for name, value in now.items() if type(value) is dict and not name.endswith("_kwargs")]
    copies = {name: copy_of_settings(now[name]) for name in run.dict_options}
    shown.update(now | copies | kept | run.schedules.by_name)


def copy_of_settings(value: Any) -> Any:
    """Copy an option's dicts and lists, and none of the objects within them."""
    if type(value) is dict:
        return {key: copy_of_settings(item) for key, item in value.items()}
    return list(map(copy_of_settings, value)) if type(value) is list else value


def set_by_user(model: Model, config: Config, names: Collection[str]) -> None:
    """Follow a Config in which the options of these names are the user's own settings."""
    run = model.training_run
    configure(model, run.choices.leave_to_user(config, names), assigned=names)
    for name in names:
        run.withheld.pop(name, None)


def show_parts(model: Any) -> None:
    """Give the model the attributes by which DQN's users reach the replay and the networks."""
    model.replay_buffer = model.training_run.replay_buffer
    model.policy = model.training_run.policy
    model.q_net, model.q_net_target = model.policy.q_net, model.policy.q_net_target
    model.batch_norm_stats = get_parameters_by_name(model.q_net, ["running_"])
    model.batch_norm_stats_target = get_parameters_by_name(model.q_net_target, ["running_"])


def set_up_rates(model: Model) -> None:
    """Call `_setup_lr_schedule`, which a subclass may override, unless it is what has assigned `learning_rate`."""
    schedules = model.training_run.schedules
    if (set_up := schedules.set_up) is not None:
        with replaced(schedules, "set_up", None):
            set_up(model)


def read_again(model: Model, names: Collection[str] = OPTIONS) -> None:
    """Follow options that have changed without an assignment, as a subclass's property or a dict of settings may."""
    for name in names:
        value = getattr(model, name)
        if value is not (present := getattr(model.training_run.config, name)) and value != present:
            _assign_option(model, name, value)


def read_unassigned_changes(model: Model) -> None:
    """Do what `read_again` does, for the few options that can change without an assignment."""
    read_again(model, _computed_options(type(model)) + model.training_run.dict_options)


@cache
def _computed_options(model_class: type) -> list[str]:
    """List the options that a subclass has turned into properties."""
    return [name for name in OPTIONS if hasattr(getattr(model_class, name), "__get__")]


def kept_by_buffer(buffer: object) -> set[str]:
    """Name the options that a `replay_buffer_class` of the user's has read once, or cannot apply."""
    if isinstance(buffer, CompressedReplayBuffer):
        return set()
    return {"n_steps", "reward_scale", "reward_clip"} | ({"gamma"} if hasattr(buffer, "gamma") else set())


def checking_assignments(model_class: T) -> T:
    """Decorate the model's class, so that assignments to a built model reach its Run."""
    handlers: dict[str, Callable[[Model, str, Any], None]] = dict.fromkeys(OPTIONS, _assign_option)
    handlers |= dict.fromkeys(("env", "replay_buffer", "action_noise"), _assign_object)
    handlers |= {"policy": _assign_policy, "seed": _assign_seed}
    handlers |= {"lr_schedule": _assign_rates, "exploration_schedule": _assign_decay}
    for name, handler in handlers.items():
        setattr(model_class, name, _Assignment(name, handler))
    return model_class


class _Assignment:
    """A descriptor without `__get__`, so that reading the attribute costs nothing extra."""

    def __init__(self, name: str, handler: Callable[[Model, str, Any], None]) -> None:
        self._name = name
        self._handler = handler

    def __set__(self, model: Model, value: object) -> None:
        if "training_run" in vars(model):
            self._handler(model, self._name, value)
        else:
            vars(model)[self._name] = value

    def __delete__(self, model: Model) -> None:
        del vars(model)[self._name]


def _assign_option(model: Model, name: str, value: object) -> None:
    run = model.training_run
    try:
        value = check(OPTIONS[name], name, value)
        _refuse_if_fixed(run, name, value)
        config = run.config.with_checked({name: value})
        run.check(config, name)
    except Exception:
        if name in run.dict_options:  # undo any edit in place, so that the model can still be trained and saved
            vars(model)[name] = copy_of_settings(getattr(run.config, name))
        raise
    if name in OF_THE_DECAY and run.config.exploration["kind"] == "epsilon":
        _require_no_epsilon(run, name)
    set_by_user(model, config, {name})
    if name == "learning_rate":
        set_up_rates(model)


def _refuse_if_fixed(run: Run, name: str, value: object) -> None:
    present = getattr(run.config, name)
    if CHANGES[name] == "never" and shape_of(name, value) != shape_of(name, present):
        raise ValueError(f"{name} shapes the network, so it cannot be changed. Pass it to NDQN for a new model.")
    switches_average = name == "average_weights" and bool(value) != bool(present)
    is_fixed = switches_average or CHANGES[name] == "at load" or name in kept_by_buffer(run.replay_buffer)
    if is_fixed and value != present:
        raise ValueError(
            f"{name} cannot be changed to {value!r} once this model is built. Pass it to NDQN, or save the model and "
            f"open it with NDQN.load(path, env, {name}=...)."
        )


def _require_no_epsilon(run: Run, name: str) -> None:
    if run.config.epsilon is not None and "epsilon" not in run.choices.chosen:
        raise ValueError(f"{name} would have no effect, as epsilon replaces it. Change epsilon, or set it to None.")


def _assign_object(model: Model, name: str, value: object) -> None:
    vars(model)[name] = value
    model.training_run.withheld.pop(name, None)
    model.training_run.use(vars(model)["env"], vars(model)["replay_buffer"])


def _assign_policy(model: Model, name: str, policy: Any) -> None:
    """`torch.compile` wraps only a policy's `forward`, which no DQN calls. The option `compile` is for the update."""
    vars(model)[name] = model.training_run.predictor.weights.policy = uncompiled(policy)  # type: ignore[assignment]


def _assign_seed(model: Model, name: str, seed: object) -> None:
    """A model reads its seed as it is built or loaded, so a new one must be applied here."""
    vars(model)[name] = check(Annotated[int, Range(0, 2**32 - 1), OR_OFF], name, seed)
    model.set_random_seed(vars(model)[name])


def _assign_rates(model: Model, name: str, schedule: Schedule) -> None:
    """Code for SB3 sets `lr_schedule` itself. Neither "auto" nor a later load may then replace it."""
    run = model.training_run
    if run.choices.is_auto or isinstance(run.config.learning_rate, tuple) or "learning_rate" in run.withheld:
        set_by_user(model, run.config.changed(learning_rate=schedule), {"learning_rate"})
    run.schedules.assign(name, schedule)
    vars(model)[name] = schedule


def _assign_decay(model: Model, name: str, schedule: Schedule) -> None:
    run = model.training_run
    _require_no_epsilon(run, name)
    run.schedules.assign(name, schedule)
    configure(model, run.choices.leave_to_user(run.config, OF_THE_DECAY))
