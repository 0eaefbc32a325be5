"""What Ray runs on a node. It is sent by value and imports nothing of ours until it has checked the version."""

import pickle
import sys
import traceback
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple


class Kit(NamedTuple):
    """All that a process needs to become an actor."""

    edition: str
    import_paths: list[str]
    blueprint: bytes


def edition() -> str:
    """Return a checksum of this machine's sb3_ndqn, as two checkouts can differ under one version number."""
    if (spec := find_spec("sb3_ndqn")) is None or spec.origin is None:
        raise ImportError("sb3-ndqn is not installed.")
    sources = sorted(path.read_text("utf-8") for path in Path(spec.origin).parent.rglob("*.py"))
    return f"{zlib.crc32(''.join(sources).encode()):08x}"


class Shell:
    worker: Any

    def call(self, method: str, *arguments: object) -> tuple[str, Any]:
        """Return "ok" and the result, or a traceback: after "unfit" if the node lacks a package, else "failed"."""
        try:
            return "ok", getattr(self, method)(*arguments)
        except Exception as error:
            is_lacking = isinstance(error, ImportError) or type(error).__name__ == "DependencyNotInstalled"
            return "unfit" if is_lacking and method == "start" else "failed", traceback.format_exc()

    def node(self) -> str:
        import ray

        return ray.get_runtime_context().get_node_id()

    def start(self, kit: Kit, seed: int, env_calls: Any) -> None:
        sys.path += [path for path in kit.import_paths if path not in sys.path]
        if (own := edition()) != kit.edition:
            raise ImportError(f"It has another version of sb3-ndqn: its checksum is {own}, and not {kit.edition}.")
        from sb3_ndqn.distributed.actors.worker import Worker

        self.worker = Worker(pickle.loads(kit.blueprint), seed, env_calls)

    def play(self, *arguments: object) -> object:
        return self.worker.play(*arguments)

    def close(self) -> None:
        self.worker.env.close()


def try_out(kit: Kit) -> None:
    """Raise if this node could not run an actor. This also leaves the kernels compiled for those that follow."""
    shell = Shell()
    kind, text = shell.call("start", kit, 0, [])
    shell.call("close")
    if kind == "unfit":
        raise ImportError(text)
