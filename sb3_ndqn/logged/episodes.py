"""A Minari dataset as a log. Minari reads one episode at a time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from sb3_ndqn.logged.jpeg import check_jpeg
from sb3_ndqn.logged.log import Piece, rows_of
from sb3_ndqn.spaces.masks import mask_in

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset


def local_dataset(name: str) -> "MinariDataset":
    try:
        import minari
    except ImportError as error:
        raise ImportError(
            f'There is no file {name!r}. If it is the id of a Minari dataset, run `pip install "minari[hdf5]"`.'
        ) from error
    try:
        return minari.load_dataset(name, download=False)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no file {name!r}, nor a Minari dataset of that id on this machine. `minari list local` shows "
            f"those that are here, and `minari download {name}` fetches one."
        ) from None


class MinariLog:
    def __init__(self, dataset: "MinariDataset", action_space: spaces.Space) -> None:
        if spaces.flatdim(dataset.action_space) != spaces.flatdim(action_space):
            raise ValueError(
                f"The dataset {dataset.id} has actions from {dataset.action_space}, and the model from {action_space}. "
                "Build the model on `dataset.recover_environment()`."
            )
        self._dataset = dataset
        self.unread_masks: str | None = None
        check_jpeg(dataset, self._episodes())

    def __len__(self) -> int:
        return int(self._dataset.total_steps)

    def pieces(self, rows: int) -> Iterator[Piece]:
        for episode in self._episodes():
            steps = len(episode.rewards)
            truncations = np.array(episode.truncations)
            truncations[-1:] = True  # the next episode does not go on from it, whatever its flags say
            fields = {
                "observations": rows_of(episode.observations, 0, steps),
                "actions": episode.actions,
                "rewards": episode.rewards,
                "next_observations": rows_of(episode.observations, 1, steps + 1),
                "terminations": episode.terminations,
                "truncations": truncations,
            }
            masks = mask_in(episode.infos or {})
            if isinstance(masks, np.ndarray) and len(masks) == steps + 1:
                fields |= {"action_masks": masks[:-1], "next_action_masks": masks[1:]}
            elif masks is not None:
                self.unread_masks = f"the infos of episode {episode.id}, but not as an array with one for each state"
            for start in range(0, steps, rows):
                stop = min(start + rows, steps)
                yield Piece(rows_of(fields, start, stop), stop - start, start, int(episode.id))

    def _episodes(self) -> Iterator["EpisodeData"]:
        episodes = iter(self._dataset.iterate_episodes())
        for number in self._dataset.episode_indices:
            try:
                episode = next(episodes)
            except (OSError, KeyError) as error:
                raise ValueError(f"The dataset {self._dataset.id} is damaged at episode {number} ({error}).") from error
            yield episode
