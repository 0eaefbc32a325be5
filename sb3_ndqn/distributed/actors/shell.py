"""What Ray runs on a node. It is sent by value and imports nothing of ours until it has checked the version."""

import pickle
import sys
import traceback
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

# "unfit" is the fault of the node, and "failed" that of the env. Both come with a text.
Answer = tuple[Literal["ok", "unfit", "failed"], Any]


class Kit(NamedTuple):
    """All that a process needs to become an actor."""

    edition: str | None  # None if any will do
    import_paths: list[str]
    blueprint: bytes


def edition() -> str | None:
    """A checksum of this machine's sb3_ndqn. Two checkouts can differ under one version number."""
    if (spec := find_spec("sb3_ndqn")) is None or spec.origin is None:
        return None
    sources = sorted(path.read_text("utf-8") for path in Path(spec.origin).parent.rglob("*.py"))
    return f"{zlib.crc32(''.join(sources).encode()):08x}"


class Shell:
    _player: Any

    def node(self) -> str:
        import ray

        return ray.get_runtime_context().get_node_id()

    def start(self, kit: Kit, seed: int, env_calls: tuple[bytes, ...]) -> Answer:
        sys.path += [path for path in kit.import_paths if path not in sys.path]
        if (own := edition()) is None:
            return "unfit", "sb3-ndqn is not installed."
        if kit.edition not in (own, None):
            return "unfit", f"It has another version of sb3-ndqn: its checksum is {own}, and not {kit.edition}."
        try:
            from sb3_ndqn.distributed.actors.player import Player

            self._player = Player(pickle.loads(kit.blueprint), seed, env_calls)
        except Exception as error:
            if isinstance(error, ImportError) or type(error).__name__ == "DependencyNotInstalled":
                return "unfit", f"{type(error).__name__}: {error}"
            return "failed", traceback.format_exc()
        return "ok", None

    def play(self, order: object, weights: object) -> Answer:
        try:
            return "ok", self._player.play(order, weights)
        except Exception:
            return "failed", traceback.format_exc()

    def close(self) -> None:
        if hasattr(self, "_player"):
            self._player.env.close()


def find_obstacle(kit: Kit) -> None:
    """Why this node could not run an actor. It also leaves the kernels compiled for those that follow."""
    shell = Shell()
    kind, text = shell.start(kit, 0, ())
    shell.close()
    if kind == "unfit":
        raise ImportError(text)
