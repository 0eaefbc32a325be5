"""NDQN's options. Each is declared here once, with its type, its default, its text and when it may change."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from sb3_ndqn.aliases import Settings
from sb3_ndqn.config import kinds
from sb3_ndqn.config.rules import check_together
from sb3_ndqn.config.values import (
    OR_OFF,
    Count,
    Flag,
    Fraction,
    Group,
    Kinds,
    MustBe,
    NotNegative,
    Positive,
    Range,
    Whole,
    check,
    choice,
)
from sb3_ndqn.spaces.actions import BINS, MAX_COMBINATIONS

# When an option may get another value: by assignment, as an argument of `NDQN.load`, or only for a new model.
Changes = Literal["any time", "at load", "never"]
Precision = Literal["auto", "fp32", "bf16"]
_Backend = Literal["auto", "native", "torch"]
_SWITCH = Group(switch=True)  # false, true for the default settings, or a dict of settings


def option(default: object, text: str, page: str = "", changes: Changes = "any time") -> Any:
    """Declare an option. `page` is the place in the manual that says more about it."""
    return Field(default, description=text, json_schema_extra={"page": page, "changes": changes})


def _listed(union: Kinds) -> str:
    return ", ".join(f'`"{name}"`' for name in union.names)


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, validate_default=True, extra="forbid", defer_build=True)


class TargetOptions(_Options):
    """What is learnt"""

    gamma: Fraction = option(0.99, "The discount of a reward for each step that it lies ahead")
    n_steps: Annotated[int, Range(1, 1000)] = option(
        3,
        "How many steps of real rewards a target sums. SB3's DQN uses 1. More carry a late reward back faster, but "
        "also carry the mistakes of exploration. At most 1,000.",
    )
    double: Flag = option(
        True, "The trained network chooses the next action, and the target network values it. This curbs overestimates."
    )
    loss: kinds.LossOption = option("huber", 'Or `"mse"`, or a function of yours', "extending.md#a-loss-term")
    huber_delta: Positive = option(1.0, "The TD error at which the Huber loss turns from square to linear")
    extra_loss: kinds.OwnFunction = option(None, "A function that adds a term to the loss", "extending.md#a-loss-term")
    munchausen: Annotated[kinds.Munchausen, _SWITCH] = option(
        False, "Lowers the reward of actions that the model thinks poor", "rainbow.md#munchausen"
    )
    reward_scale: Positive = option(1.0, "Multiplies the rewards that are learnt from, with any bonus. Logs stay raw.")
    reward_clip: Annotated[Positive, OR_OFF] = option(None, "Keeps each scaled reward within this distance of 0")
    conservative: NotNegative = option(0.0, "The weight of a penalty on actions that a log lacks", "logged_data.md")
    imitation: NotNegative = option(
        1.0, "The weight of the loss that makes a demonstrated action the best", "logged_data.md"
    )


class ActionOptions(_Options):
    """Actions"""

    branches: Annotated[Flag | Literal["auto"], MustBe("True, False or 'auto'")] = option(
        "auto",
        "`True` learns a value for each choice of each part of the action, and `False` one for each combination. "
        '`"auto"` is `True` for more than 4,096 combinations.',
        "actions.md#branches",
        "never",
    )
    bins: Annotated[int, Range(2, MAX_COMBINATIONS)] = option(
        BINS, "The choices for each number of a `Box` action", "actions.md#real-numbers", "never"
    )


class NetworkOptions(_Options):
    """The network"""

    policy_kwargs: kinds.Arguments = option(None, "The arguments of the policy, such as `net_arch`", changes="never")
    dueling: Flag = option(
        True,
        "The network ends in two streams: one for the state's value, and one for each action's advantage over it. "
        "Each has the layers of `net_arch`, which for the default `CnnPolicy` is one layer of 512.",
        changes="never",
    )
    head: kinds.HeadOption = option(
        "scalar",
        f"What the outputs mean, such as a distribution of returns: {_listed(kinds.HEAD_KINDS)}, or a class of yours",
        "rainbow.md#heads",
        "never",
    )
    torso: kinds.TorsoOption = option(
        None,
        'The layers that read an image: `"nature"`, `"data_efficient"`, `"compact"`, `"padded"` or `"impala"`. Or '
        '`"items"` for [tables](items.md), `"board"` for grids, `"mlp"` for other observations, or a features '
        "extractor's class.",
        "rainbow.md#torsos",
        "never",
    )
    downscale: Annotated[int, Range(1, 16)] = option(
        1, "Shrinks images by this factor. `predict` still takes them at full size.", changes="never"
    )
    center_frames: Flag = option(
        False, "Subtracts the mean image of the warm-up and divides by 64, where SB3 divides by 255", changes="never"
    )
    cell_codes: Flag = option(
        False, "Reads the numbers in a small grid as names of things, not as pixels", "auto.md#small-grids", "never"
    )
    autoscale: Flag = option(False, "Learns the units of the observations and of the values", "auto.md#units", "never")
    recurrent: Annotated[kinds.Recurrent, _SWITCH] = option(
        False, "Gives the network a memory of the episode", "recurrent.md", "never"
    )
    average_weights: Annotated[int, Range(0, 10**6)] = option(
        0, "Plays with an average of the weights over about this many updates", "rainbow.md#averaged-weights"
    )


class UpdateOptions(_Options):
    """Updates"""

    learning_rate: kinds.RateOption = option(
        1e-4, "A number, one of SB3's schedules, or a schedule by steps", "controls.md#schedules"
    )
    batch_size: Annotated[int, Range(1, 2**20)] = option(32, "The transitions in each update")
    learning_starts: Whole = option(100, "The steps of the warm-up")
    train_freq: kinds.TrainFreqOption = option(4, 'The length of a rollout, in steps or as in `(1, "episode")`')
    gradient_steps: Annotated[int, Range(-1)] = option(1, "The updates after each rollout. -1 is one for each step.")
    target_update_interval: Count = option(10_000, "The steps between two moves of the target network")
    tau: Fraction = option(1.0, "The share of the way to the trained network that the target network moves")
    max_grad_norm: Annotated[float, Range(0, above_low=True, may_be_infinite=True)] = option(
        10, "A longer gradient is shortened to this length"
    )
    weight_decay: NotNegative = option(0.0, "As in AdamW, each update shrinks weights by this times the learning rate")


class ReplayOptions(_Options):
    """What is replayed"""

    buffer_size: Annotated[int, Range(1, 10**10)] = option(1_000_000, "The steps that are kept", changes="at load")
    prioritized: Annotated[kinds.Prioritized, _SWITCH] = option(
        False, "Replays transitions with large errors more often", "rainbow.md#prioritised-replay", "at load"
    )
    sampler: kinds.OwnClass = option(
        None, "A class of yours that chooses what is replayed", "extending.md#a-sampler", "at load"
    )
    augment: Annotated[kinds.Augment, _SWITCH] = option(
        False, "Shifts the images of each batch at random", "rainbow.md#shifted-images"
    )
    replay_buffer_class: Any = option(None, "Another buffer than ours, such as HER's", changes="at load")
    replay_buffer_kwargs: kinds.Arguments = option(None, "The arguments of the buffer", changes="at load")
    optimize_memory_usage: Any = option(False, "Passed on to the buffer. Ours needs no such help.", changes="at load")


class ExplorationOptions(_Options):
    """Exploring"""

    exploration_initial_eps: Fraction = option(1.0, "The first ε")
    exploration_final_eps: Fraction = option(0.05, "The last ε")
    exploration_fraction: NotNegative = option(0.1, "The share of the run over which ε falls")
    epsilon: kinds.EpsilonOption = option(
        None, "One ε, or a schedule by steps, in place of the three options above", "controls.md#schedules"
    )
    wait_for_rewards: Whole = option(
        0, "Lengthens the warm-up until this many rewards other than 0 have come", "auto.md#rare-rewards"
    )
    exploration_repeat: Annotated[int, Range(1, 10**6)] = option(
        1, "The most steps for which a random action is held", "exploration.md#holding-a-random-action", "at load"
    )
    noisy: Annotated[kinds.Noisy, _SWITCH] = option(
        False, "Explores through learnt noise in the weights", "rainbow.md#noisy-networks", "never"
    )
    ensemble: kinds.EnsembleOption = option(
        1, "Learns several sets of Q-values, and follows one for each episode", "exploration.md#ensembles", "never"
    )
    bonus: kinds.BonusOption = option(
        None, '`"counts"` or `"e_values"`: an extra reward for novelty', "exploration.md#bonuses", "at load"
    )
    exploration: kinds.ExplorationOption = option(
        "epsilon", 'Or `"lll"`, which prefers actions that lead to little-seen states', "exploration.md#lll", "at load"
    )


class SpeedOptions(_Options):
    """Speed"""

    backend: Annotated[_Backend, choice(_Backend)] = option(
        "auto", 'Or `"native"`, `"torch"`: the code that computes updates', "backends.md", "at load"
    )
    parallel: Flag = option(False, "Runs updates on other threads, as the envs step", "backends.md#threads", "at load")
    actors: kinds.ActorsOption = option(0, "Plays the env in this many other processes", "actors.md")
    precision: Annotated[Precision, choice(Precision)] = option(
        "auto",
        'Or `"fp32"`, `"bf16"`. Auto is fp32 on a CPU. On a GPU that has the 16-bit format bf16, it takes that for '
        "convolutional networks. Weights, the output layer and `predict` stay in fp32.",
        changes="at load",
    )
    compile: Flag = option(
        False,
        "Runs the update through `torch.compile`. On a GPU it uses CUDA graphs, unless `parallel` is on. It warns if "
        "torch gives up compiling.",
        changes="at load",
    )


class Config(
    TargetOptions, ActionOptions, NetworkOptions, UpdateOptions, ReplayOptions, ExplorationOptions, SpeedOptions
):
    """The checked options of one model, each in its proper type and with its defaults filled in."""

    def changed(self, **changes: object) -> Self:
        """Return a Config with these other values, or raise a ValueError that says what is wrong with them."""
        return self.with_checked({name: check(OPTIONS[name], name, value) for name, value in changes.items()})

    def with_checked(self, changes: Settings) -> Self:
        """Do what `changed` does, for values that have each been checked."""
        config = self.model_copy(update=changes)
        check_together(config)
        return config


OPTIONS: dict[str, object] = {name: field.rebuild_annotation() for name, field in Config.model_fields.items()}
DEFAULTS: dict[str, Any] = {name: field.default for name, field in Config.model_fields.items()}  # as users write them
CHANGES: dict[str, Changes] = {
    name: field.json_schema_extra["changes"]  # type: ignore[index, misc]
    for name, field in Config.model_fields.items()
}
DEFAULT = Config.model_construct().changed(**DEFAULTS)
# The options that give the weights their shapes and their meaning, with the values that leave the network as SB3's.
FIXED_OPTIONS: Settings = {
    name: getattr(DEFAULT, name) for name in OPTIONS if CHANGES[name] == "never" and name != "policy_kwargs"
} | {"dueling": False}
# Those of them that a policy takes. Of the others it sees only the space of flat actions.
NETWORK_OPTIONS = {name: plain for name, plain in FIXED_OPTIONS.items() if name not in ActionOptions.model_fields}


def checked(arguments: Mapping[str, object]) -> Settings:
    """Return those of `arguments` that are options, as a Config would hold them."""
    given = {name: value for name, value in arguments.items() if name in OPTIONS}
    config = DEFAULT.changed(**given)
    return {name: getattr(config, name) for name in given}


def shape_of(name: str, option: Any) -> object:
    """Return the part of one of the FIXED_OPTIONS that the weights depend on."""
    return {"size": option["size"]} if name == "recurrent" and option else option
