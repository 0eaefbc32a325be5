"""A Minari dataset as a log. Minari reads one episode at a time."""

import warnings
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from sb3_ndqn.logged.columns import Piece, rows_of
from sb3_ndqn.spaces.masks import mask_in

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

_DARKEST_PICTURE = 64  # an array whose values all stay below this is taken to hold codes, and not brightness
_EPISODES_TO_LOOK_AT = 10


def local_dataset(name: str) -> "MinariDataset":
    try:
        import minari

        return minari.load_dataset(name, download=False)
    except (ImportError, FileNotFoundError) as error:
        remedy = 'pip install "minari[hdf5]"' if isinstance(error, ImportError) else f"minari download {name}"
        raise type(error)(f"There is no file {name!r}. If it is the id of a Minari dataset, run `{remedy}`.") from error


class MinariLog:
    def __init__(self, dataset: "MinariDataset", action_space: spaces.Space) -> None:
        if spaces.flatdim(dataset.action_space) != spaces.flatdim(action_space):
            raise ValueError(
                f"The dataset {dataset.id} has actions from {dataset.action_space}, and the model from {action_space}. "
                "Build the model on `dataset.recover_environment()`."
            )
        self._dataset = dataset
        if dataset.storage.metadata.get("jpeg_encoding", True):
            self._check_jpeg()

    def __iter__(self) -> Iterator[Piece]:
        try:
            yield from map(_as_piece, self._dataset.iterate_episodes())
        except (OSError, KeyError) as error:
            raise ValueError(f"The dataset {self._dataset.id} is damaged ({error}).") from error

    def _check_jpeg(self) -> None:
        """Warn of pictures that were stored as JPEG. Refuse grids of codes, as a code that is off by one is another."""
        space, brightest = self._dataset.observation_space, dict[str, int]()
        for piece in islice(self, _EPISODES_TO_LOOK_AT):
            for name, frames in _pictures("observations", space, piece.fields["observations"]):
                brightest[name] = max(brightest.get(name, 0), int(frames.max(initial=0)))
        for name, value in brightest.items():
            fact = f"The dataset {self._dataset.id} stores its {name} as JPEG"
            advice = "Record it with jpeg_encoding=False, in Minari's DataCollector or create_dataset_from_buffers."
            if value < _DARKEST_PICTURE:
                raise ValueError(
                    f"{fact}. They go no higher than {value}, and so look like a grid of codes, which JPEG turns into "
                    f"other codes. {advice} If they are dark pictures, give add_data their arrays in a dict."
                )
            warnings.warn(f"{fact}, so their pixels differ from those that the model will see. {advice}", stacklevel=1)


def _as_piece(episode: "EpisodeData") -> Piece:
    steps = len(episode.rewards)
    fields = {
        "observations": rows_of(episode.observations, 0, steps),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "next_observations": rows_of(episode.observations, 1, steps + 1),
        "terminations": episode.terminations,
        "truncations": np.append(episode.truncations[:-1], True),  # no episode goes on into the next
    }
    masks = mask_in(episode.infos or {})
    if isinstance(masks, np.ndarray) and len(masks) == steps + 1:
        fields |= {"action_masks": masks[:-1], "next_action_masks": masks[1:]}
    where = f"the infos of episode {episode.id}, but not as an array with one for each state"
    return Piece(fields, steps, None if masks is None else where, int(episode.id))


def _pictures(name: str, space: spaces.Space, values: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the frames of each part of the observations that Minari takes for a picture."""
    from minari.dataset.minari_storage import is_image_space

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _pictures(f"{name}/{key}", part, values[key])
    elif is_image_space(space):
        yield name, values
