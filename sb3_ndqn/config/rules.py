"""The rules between options, and between the options and the env. Each option has been checked alone by then."""

from typing import TYPE_CHECKING

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ndqn.config.kinds import HEADS_WITH_BRANCHES, HEADS_WITH_OWN_LOSS, HEADS_WITHOUT_MSE, TORSOS_WITH_OWN_INPUTS
from sb3_ndqn.spaces.actions import MAX_COMBINATIONS
from sb3_ndqn.spaces.fitting import UnsupportedEnvError
from sb3_ndqn.spaces.observations import by_key, image_keys

if TYPE_CHECKING:
    from sb3_ndqn.config.options import Config


def check_together(config: "Config") -> None:
    """Refuse options that contradict each other."""
    head = config.head
    if head["kind"] == "c51" and "v_min" in head and head["v_min"] >= head["v_max"]:
        raise ValueError(f"The v_min of head must be below its v_max. Got {head['v_min']} and {head['v_max']}.")
    refuses_mse = config.loss == "mse" and head["kind"] in HEADS_WITHOUT_MSE
    if refuses_mse or (config.loss != "huber" and head["kind"] in HEADS_WITH_OWN_LOSS):
        raise ValueError(
            f"loss={config.loss!r} does not apply, as the {head['kind']} head has a loss of its own. "
            "Set loss='huber', which is the default."
        )
    has_ensemble = isinstance(config.ensemble, dict)
    if config.noisy and has_ensemble and not config.ensemble["shared"]:
        raise ValueError("noisy needs the heads of ensemble to share their hidden layers. Drop noisy, or set shared.")
    if config.exploration["kind"] == "lll" and config.exploration_repeat > 1:
        raise ValueError("exploration_repeat holds random actions, and exploration='lll' takes none. Drop one of them.")
    if config.prioritized and config.sampler:
        raise ValueError("prioritized and sampler both choose what is replayed. Drop one of them.")
    if config.recurrent and (has_ensemble or config.compile):
        raise ValueError("recurrent does not combine with ensemble or with compile. Drop one of them.")
    is_shaped = config.torso and config.torso["kind"] in TORSOS_WITH_OWN_INPUTS
    if is_shaped and (config.cell_codes or config.downscale > 1 or config.center_frames or config.augment):
        raise ValueError(
            f"torso={config.torso['kind']!r} prepares its own inputs. Drop cell_codes, downscale, center_frames and "  # type: ignore[index]
            "augment."
        )
    if config.cell_codes and (config.downscale > 1 or config.center_frames or config.augment):
        raise ValueError(
            "cell_codes is for grids, and downscale, center_frames and augment for pictures. Drop one kind."
        )


def check_with_envs(config: "Config", n_envs: int) -> None:
    """Refuse options under which so many envs cannot be trained on."""
    if n_envs > config.buffer_size:
        raise ValueError(f"buffer_size={config.buffer_size} cannot hold one step of {n_envs} envs. Raise it.")
    if n_envs > 1 and config.train_freq.unit is TrainFrequencyUnit.EPISODE:
        raise UnsupportedEnvError(f"A train_freq in episodes needs one env, not {n_envs}. Give it in steps.")


class NoBranchesError(ValueError):
    """An option needs a value for each combination of choices, and the actions have branches."""


def against_branches(config: "Config") -> str | None:
    """Name an option that needs one output for each whole action, if there is one."""
    against = {
        f"the head {config.head['kind']!r}": config.head["kind"] not in HEADS_WITH_BRANCHES,
        "exploration='lll'": config.exploration["kind"] == "lll",
        "bonus='e_values'": config.bonus and config.bonus["kind"] == "e_values",
    }
    return next(filter(against.get, against), None)


def check_with_branches(config: "Config") -> None:
    if what := against_branches(config):
        raise NoBranchesError(
            f"These actions have a branch for each part, and {what} needs a value for each combination. Drop it, or "
            f"for up to {MAX_COMBINATIONS:,} combinations set branches=False."
        )


def check_with_space(config: "Config", space: spaces.Space) -> None:
    """Refuse the options for images where the observations do not suit them."""
    factor = config.downscale
    for name, is_on in (("downscale", factor > 1), ("center_frames", config.center_frames)):
        if is_on and not is_image_space(space):
            raise ValueError(f"{name} needs uint8 images, but the observations are {space}. Leave it out.")
    shapes = [by_key(space)[key].shape for key in image_keys(space)]
    if factor > 1 and any(side % factor for side in shapes[0][1:]):
        raise ValueError(f"downscale={factor} must divide the height and width of {space.shape} images.")
    if not config.augment:
        return
    if not shapes:
        raise ValueError(f"augment shifts images, but the observations are {space}. Leave it out.")
    for shape in shapes:
        if shape[2] < min(shape[:2]):  # SB3 moves the channels of uint8 images only
            raise ValueError(
                f"augment needs channels first, but the observations have shape {shape}. Transpose them in the env, "
                "or make them uint8 from 0 to 255."
            )
    if config.augment["shift"] >= (shortest := min(side // factor for shape in shapes for side in shape[1:])):
        raise ValueError(f"The shift of augment must be below {shortest}, the shortest side of the images.")
