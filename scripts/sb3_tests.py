"""Run the DQN cases of Stable-Baselines3's own tests, with NDQN in DQN's place.

    python scripts/sb3_tests.py CHECKOUT [pytest's arguments]

CHECKOUT is a clone of SB3 at the tag of the installed version, or its unpacked source distribution.
"""

import argparse
import inspect
import sys
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import pytest
import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ndqn import NDQN

# The tests or cases that ask for what only SB3's DQN has, each with that thing. They must fail, and all others pass.
PINNED = {
    ("test_callbacks.py", "test_eval_callback_logs_are_written_with_the_correct_timestep"): "the folder DQN_1",
    ("test_n_step_replay.py", "test_run"): "NStepReplayBuffer",
    ("test_spaces.py", "test_action_spaces[Pendulum-v1-NDQN]"): "a refusal of Box actions",
    ("test_spaces.py", "test_action_spaces[env2-NDQN]"): "a refusal of Box actions",
}


class OnlyDQN:
    """A pytest plugin."""

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Function]) -> None:
        config.hook.pytest_deselected(items=[item for item in items if not _is_of_dqn(item)])
        items[:] = filter(_is_of_dqn, items)
        for item in items:
            if name := PINNED.get((item.path.name, item.originalname)) or PINNED.get((item.path.name, item.name)):
                item.add_marker(pytest.mark.xfail(reason=f"it asks for {name}", strict=True))


def _is_of_dqn(item: pytest.Function) -> bool:
    """A test of several algorithms takes each as a parameter, by its class or its name. Others name DQN themselves."""
    values = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
    if algorithms := [value for value in values if inspect.isclass(value) and issubclass(value, BaseAlgorithm)]:
        return NDQN in algorithms
    return "dqn" in [value for value in values if isinstance(value, str)] or "DQN" in inspect.getsource(item.function)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    arguments, for_pytest = parser.parse_known_args()
    checkout = arguments.checkout.resolve()
    version_file = checkout / "stable_baselines3" / "version.txt"
    if not (version_file.is_file() and (checkout / "tests").is_dir()):
        parser.error(f"{checkout} is not a checkout of Stable-Baselines3 with its tests.")
    if (found := version_file.read_text().strip()) != (installed := stable_baselines3.__version__):
        parser.error(f"{checkout} has version {found}, and {installed} is installed. Check out the tag v{installed}.")
    for module in ("stable_baselines3", "stable_baselines3.dqn", "stable_baselines3.dqn.dqn"):
        vars(import_module(module))["DQN"] = NDQN
    files = [str(path) for path in sorted(checkout.glob("tests/test_*.py")) if "DQN" in path.read_text()]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # some tests write to the working directory
        return pytest.main([*files, "-p", "no:cacheprovider", "-ra", *for_pytest], plugins=[OnlyDQN()])


if __name__ == "__main__":
    sys.exit(main())
