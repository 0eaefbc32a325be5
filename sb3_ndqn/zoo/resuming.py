"""Recording how a Zoo run was started, and finishing it from that record."""

import contextlib
import importlib
import os
import re
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import cloudpickle
import gymnasium as gym
import torch as th
from stable_baselines3.common.utils import set_random_seed

from sb3_ndqn.aliases import Settings, StateDict
from sb3_ndqn.config.kinds import with_count
from sb3_ndqn.encoding.references import unpickle
from sb3_ndqn.persistence import migrations
from sb3_ndqn.persistence.archive import read_archive, write_archive
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.zoo.registration import register

SNAPSHOTS = Path("snapshots")
STARTING_MODEL = SNAPSHOTS / "starting_model.zip"  # a copy of what `-i` named
FINISHED = SNAPSHOTS / "finished"
_LAUNCH = SNAPSHOTS / "launch"


def record_launch(folder: Path, arguments: Settings, entry: Settings, subclass: type | None) -> None:
    """Record the arguments and any subclass of the Zoo's manager, the entry, and the model that `-i` names."""
    if model := arguments.get("trained_agent"):
        with open(model, "rb") as source, atomic_write(folder / STARTING_MODEL) as copy:
            shutil.copyfileobj(source, copy)
    spec = gym.spec(arguments["env_id"])
    settings = cloudpickle.dumps({"arguments": arguments, "entry": entry, "spec": spec, "subclass": subclass})
    _write_launch(folder, {"settings": settings, "cwd": os.getcwd(), "threads": th.get_num_threads(), "actors": None})


def _write_launch(folder: Path, launch: StateDict) -> None:
    with atomic_write(folder / _LAUNCH) as file:
        write_archive(file, "launch", migrations.VERSION, launch)


def resume(run_dir: str | Path, actors: int | None = None) -> None:
    """Finish a Zoo run of ndqn in its own folder, with its own settings and what is left of its budget.

    A run that has finished is left as it is. A resume runs the program that the folder records, pickles and all, so the
    folder must be your own.

    :param actors: The number of actors from now on, in place of the run's own
    """
    register()
    from sb3_ndqn.zoo.manager import NDQNManager  # importing the Zoo patches Gymnasium, so it waits until here

    folder = Path(run_dir).resolve()
    if not (folder / _LAUNCH).is_file():
        raise FileNotFoundError(f"{folder} is not the folder of an ndqn run with snapshots, such as logs/ndqn/ENV_1.")
    if (folder / FINISHED).exists():
        return print(f"{folder} has already finished.")
    with (folder / _LAUNCH).open("rb") as file:
        launch = migrations.launch(read_archive(file, folder / _LAUNCH, "launch", migrations.VERSION))
    # Relative paths and the user's own modules are found from where the run began.
    with contextlib.chdir(launch["cwd"] if os.path.isdir(launch["cwd"]) else "."), contextlib.ExitStack() as undo:
        sys.path.insert(0, os.getcwd())
        undo.callback(sys.path.remove, os.getcwd())
        undo.callback(th.set_num_threads, th.get_num_threads())
        th.set_num_threads(launch["threads"])  # their number affects rounding
        settings = unpickle(launch["settings"])
        arguments, entry = settings["arguments"], settings["entry"]
        for package in getattr(arguments["args"], "gym_packages", ()):
            importlib.import_module(package)
        gym.registry.setdefault(settings["spec"].id, settings["spec"])  # a script may have registered it
        if getattr(arguments["args"], "track", False):
            warnings.warn("The rest of this run goes to TensorBoard only. Upload it with `wandb sync`.", stacklevel=2)
        if (count := launch["actors"] if actors is None else actors) is not None:
            entry["actors"] = with_count(entry.get("actors"), count)
        if launch.get("eval_freq_given"):  # version 1 notes this, for a flag that equals the Zoo's default
            entry["eval_freq"] = arguments["eval_freq"]
        set_random_seed(arguments.get("seed", 0))
        manager = (settings["subclass"] or NDQNManager)(**arguments)
        manager.reopen(folder, entry)
        model, _ = manager.setup_experiment()
        if actors is not None:  # now that it has been checked, and the folder is locked
            _write_launch(folder, launch | {"actors": int(actors)})
        manager.learn(model)
        manager.save_trained_model(model)


def for_shell(word: str | Path) -> str:
    """Quote a word so that sh, PowerShell and cmd all read it, where that can be done. cmd knows no single quotes."""
    text = word.absolute().as_posix() if isinstance(word, Path) else word
    return shlex.quote(text) if shlex.quote(text) == text or re.search(r'[$`"!\\]', text) else f'"{text}"'
