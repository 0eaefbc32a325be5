"""Where playback goes. Each output is a context that yields a function, which returns True once it wants no more."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
from PIL import Image

from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.use.playback import Moment

Sink = Callable[[Image.Image], bool | None]
MAX_GIF_FRAMES = 3000  # they are all held in memory
_SHORTEST_GIF_DELAY = 20  # ms; browsers slow anything shorter to 100


def recording(path: Path, delay_ms: float) -> AbstractContextManager[Sink]:
    kinds: dict[str, Any] = {".mp4": _mp4, ".gif": _gif, "": _numbered_frames}
    if path.suffix.lower() not in kinds:
        raise ValueError(f"Cannot record to {path}. Name an .mp4 or .gif file, or a folder for numbered frames.")
    return kinds[path.suffix.lower()](path, max(delay_ms, 1))


@contextmanager
def _mp4(path: Path, delay_ms: float) -> Iterator[Sink]:
    settings: Any = {"format": "mp4", "fps": 1000 / delay_ms, "macro_block_size": 2}  # H.264 needs even sides
    with atomic_write(path) as file, imageio.get_writer(file, **settings) as video:
        yield lambda picture: video.append_data(np.asarray(picture))


@contextmanager
def _gif(path: Path, delay_ms: float) -> Iterator[Sink]:
    pictures: list[Image.Image] = []

    def write(picture: Image.Image) -> bool:
        pictures.append(picture.quantize(64, Image.Quantize.FASTOCTREE))
        return len(pictures) >= MAX_GIF_FRAMES

    with atomic_write(path) as file:
        yield write
        duration = max(delay_ms, _SHORTEST_GIF_DELAY)
        pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=duration, loop=0)


@contextmanager
def _numbered_frames(folder: Path, delay_ms: float) -> Iterator[Sink]:
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "000000.png").exists():
        raise FileExistsError(f"{folder} has frames already, which would mix with these. Choose another folder.")
    numbers = count()
    yield lambda picture: picture.save(folder / f"{next(numbers):06}.png")


@contextmanager
def window(title: str, delay_ms: float) -> Iterator[Sink]:
    import pygame

    pygame.display.init()
    if pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ:
        raise OSError("There is no display to open a window on. Record with --video FILE.mp4 instead.")
    pygame.display.set_caption(title)
    clock = pygame.time.Clock()

    def show(picture: Image.Image) -> bool:
        screen = pygame.display.get_surface() or pygame.display.set_mode(picture.size)
        screen.blit(pygame.image.frombytes(picture.tobytes(), picture.size, "RGB"), (0, 0))
        pygame.display.flip()
        clock.tick(1000 / delay_ms if delay_ms else 0)
        events = pygame.event.get()
        return any(e.type == pygame.QUIT or (e.type == pygame.KEYDOWN and e.key == pygame.K_ESCAPE) for e in events)

    try:
        yield show
    finally:
        pygame.display.quit()


@contextmanager
def dump(path: Path) -> Iterator[Callable[[Moment], None]]:
    """Write an npz file. Each frame is a member of its own, so that neither writing nor reading holds them all."""
    columns: dict[str, list[Any]] = {name: [] for name in ("q_values", "action", "reward", "episode", "ram")}
    with atomic_write(path, ".npz") as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:

        def store(name: str, values: Any) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)

        def write(moment: Moment) -> None:
            store(f"frame_{len(columns['action']):06}", moment.frame)
            for name, column in columns.items():
                column.append(getattr(moment, name))

        yield write
        for name, column in columns.items():
            if column[0] is not None:
                store(name, column)
