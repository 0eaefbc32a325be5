"""Finishing an interrupted Zoo run."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import torch as th
from stable_baselines3.common.utils import set_random_seed

from sb3_ndqn.config.kinds import with_count
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.zoo.registration import register
from sb3_ndqn.zoo.run_folder import RunFolder


def resume(run_dir: str | Path, actors: int | None = None) -> None:
    """Finish a Zoo run of ndqn in its own folder, with its own settings and what is left of its budget.

    A run that has finished is left as it is. A resume runs the program that the folder records, pickles and all, so the
    folder must be your own.

    :param actors: The number of actors from now on, in place of the run's own
    """
    register()
    from sb3_ndqn.zoo.manager import NDQNManager  # importing the Zoo patches Gymnasium, so it waits until here

    run = RunFolder(run_dir)
    launch = run.read_launch()
    if run.finished.exists():
        print(f"{run.path} has already finished.")
        return
    with _as_launched(Path(launch["cwd"]), launch["threads"]):
        settings = unpickle(launch["settings"])
        arguments = settings["arguments"]
        for package in getattr(arguments["args"], "gym_packages", ()):
            importlib.import_module(package)
        gym.registry.setdefault(settings["spec"].id, settings["spec"])  # a script may have registered it
        if getattr(arguments["args"], "track", False):
            warnings.warn("The rest of this run goes to TensorBoard only. Upload it with `wandb sync`.", stacklevel=2)
        set_random_seed(arguments.get("seed", 0))
        manager = (settings["subclass"] or NDQNManager)(**arguments)
        entry = settings["entry"]
        if (count := launch["actors"] if actors is None else actors) is not None:
            entry["actors"] = with_count(entry.get("actors"), count)
        if launch.get("eval_freq_given"):  # a release noted this, for a flag that equals the Zoo's default
            entry["eval_freq"] = arguments["eval_freq"]
        manager.reopen(run, entry)
        model, _ = manager.setup_experiment()
        if actors is not None:  # now that it has been checked, and the folder is locked
            run.write_launch(launch | {"actors": int(actors)})
        manager.learn(model)
        manager.save_trained_model(model)


@contextlib.contextmanager
def _as_launched(cwd: Path, threads: int) -> Iterator[None]:
    """Relative paths and the user's own modules are found from where the run began. Threads affect rounding."""
    own_threads = th.get_num_threads()
    with contextlib.chdir(cwd if cwd.is_dir() else Path.cwd()):
        sys.path.insert(0, entry := str(Path.cwd()))
        th.set_num_threads(threads)
        try:
            yield
        finally:
            th.set_num_threads(own_threads)
            sys.path.remove(entry)
