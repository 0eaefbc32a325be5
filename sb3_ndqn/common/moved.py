"""Import paths of earlier releases, which programs and pickles still name."""

import sys
from importlib import import_module

MOVED = {
    "exploration": "acting",
    "exploration.counts": "acting.counts",
    "exploration.cts": "acting.cts",
    "exploration.e_values": "acting.e_values",
    "exploration.epsilon": "acting.epsilon",
    "exploration.guides": "acting.guides",
    "exploration.tilings": "acting.tilings",
    "learning.heads": "networks.heads",
}


def keep_old_paths() -> None:
    for old, new in MOVED.items():
        parent, _, name = f"sb3_ndqn.{old}".rpartition(".")
        module = sys.modules[f"{parent}.{name}"] = import_module(f"sb3_ndqn.{new}")
        setattr(import_module(parent), name, module)
