"""Minari stores pictures as JPEG by default, so a dataset's observations may not be those that the env gave."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from gymnasium import spaces

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

_DARKEST_PICTURE = 64  # an array whose values all stay below this is taken to hold codes, and not brightness
_EPISODES_TO_LOOK_AT = 10


def check_jpeg(dataset: "MinariDataset", episodes: Iterable["EpisodeData"]) -> None:
    """Warn of pictures that were stored as JPEG, and refuse grids of codes, as a code that is off by one is another."""
    if not dataset.storage.metadata.get("jpeg_encoding", True):
        return
    brightest: dict[str, int] = {}
    for episode in islice(episodes, _EPISODES_TO_LOOK_AT):
        for name, frames in _encoded("observations", dataset.observation_space, episode.observations):
            brightest[name] = max(brightest.get(name, 0), int(frames.max()))
        if all(value >= _DARKEST_PICTURE for value in brightest.values()):
            break
    advice = "Record it again with jpeg_encoding=False, in Minari's DataCollector or create_dataset_from_buffers."
    for name, value in brightest.items():
        if value < _DARKEST_PICTURE:
            raise ValueError(
                f"The dataset {dataset.id} stores its {name} as JPEG. They go no higher than {value}, and so look like "
                f"a grid of codes, which JPEG turns into other codes. {advice} If they are dark pictures, give "
                "add_data their arrays in a dict."
            )
    if brightest:
        warnings.warn(
            f"The dataset {dataset.id} stores its {', '.join(brightest)} as JPEG, so their pixels differ from the "
            f"env's, and the model may play worse than it learnt to. {advice}",
            stacklevel=1,
        )


def _encoded(name: str, space: spaces.Space, values: Any) -> Iterator[tuple[str, Any]]:
    """The name and the frames of each part of an episode's observations that Minari takes for a picture."""
    from minari.dataset.minari_storage import is_image_space

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _encoded(f"{name}/{key}", part, values[key])
    elif is_image_space(space):
        yield name, values
