"""What follows `--`: the arguments for the Zoo."""

import argparse
import io
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from sb3_ndqn.aliases import Settings
from sb3_ndqn.envs.recipes.recipe import import_packages
from sb3_ndqn.overrides import replaced
from sb3_ndqn.zoo.registration import register

_SET_BY_US = {
    **dict.fromkeys(("--algo", "--env", "-f", "--log-folder"), "Put it before the --."),
    "--seed": "Use --first-seed, before the --.",
    "--num-threads": "Use --threads, before the --.",
    **dict.fromkeys(("-optimize", "--optimize-hyperparameters"), "Use `ndqn tune`."),
    **dict.fromkeys(("-i", "--trained-agent", "-uuid", "--uuid"), "A job starts afresh, in a folder of its own."),
}


@dataclass(frozen=True)
class ZooArguments:
    conf: str | None
    params: tuple[str, ...]  # each as "key:expression"
    steps: int
    packages: tuple[str, ...]
    others: tuple[str, ...]

    @classmethod
    def parse(cls, words: tuple[str, ...]) -> Self:
        for flag in _SET_BY_US.keys() & {word.partition("=")[0] for word in words}:
            raise ValueError(f"{flag} cannot go to the Zoo. {_SET_BY_US[flag]}")
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("-conf", "--conf-file")
        parser.add_argument("-params", "--hyperparams", nargs="+", action="extend", default=[])
        parser.add_argument("-n", "--n-timesteps", type=int, default=-1)
        parser.add_argument("--gym-packages", nargs="+", default=[])
        try:
            known, others = parser.parse_known_args(words)
        except argparse.ArgumentError as error:
            raise ValueError(f"In the Zoo's arguments: {error}") from error
        as_the_zoo_reads(others)
        return cls(
            known.conf_file, tuple(known.hyperparams), known.n_timesteps, tuple(known.gym_packages), tuple(others)
        )

    def with_settings(self, settings: Settings) -> Self:
        return replace(self, params=(*self.params, *(f"{key}:{value!r}" for key, value in settings.items())))

    def without_settings(self) -> Self:
        return replace(self, conf=None, params=())

    def config_file(self) -> tuple[str, bytes] | None:
        is_file = self.conf is not None and Path(self.conf).is_file()
        return (Path(self.conf).suffix, Path(self.conf).read_bytes()) if self.conf and is_file else None

    def words(self) -> tuple[str, ...]:
        """All but a -conf file, which travels by its content."""
        conf = ("-conf", self.conf) if self.conf and not Path(self.conf).is_file() else ()
        lists = [("-params", *self.params)] * bool(self.params) + [("--gym-packages", *self.packages)] * bool(
            self.packages
        )
        return (*self.others, *conf, *(word for each in lists for word in each), "-n", str(self.steps))

    def pinned(self) -> Settings:
        from rl_zoo3.utils import StoreDict

        parsed = argparse.Namespace()
        try:
            StoreDict([], "params")(None, parsed, self.params)
        except (NameError, SyntaxError) as error:
            raise ValueError(
                f"-params takes KEY:PYTHON, with text in inner quotes, as in \"loss:'mse'\": {error}"
            ) from error
        return parsed.params

    def entry(self, algo: str, env_id: str, for_trials: bool = False) -> Settings:
        """The settings that the Zoo would train with. Raises ValueError if it could not start."""
        register()
        from rl_zoo3.exp_manager import ALGOS, ExperimentManager

        import_packages({"env_id": env_id, "gym_packages": self.packages})
        if algo not in ALGOS:
            raise ValueError(f"The Zoo has no algorithm {algo!r}. The choices are: {', '.join(ALGOS)}.")
        settings: Settings = {"n_timesteps": self.steps, "hyperparams": self.pinned(), "config": self.conf}
        settings["optimize_hyperparameters"] = for_trials  # which get a shorter warm-up
        manager: Any = ExperimentManager(argparse.Namespace(), algo, env_id, "", **settings)
        with redirect_stdout(io.StringIO()):
            entry = manager._resolve_entry() if algo == "ndqn" else manager.read_hyperparameters()[0]
        given = as_the_zoo_reads(self.others).env_kwargs
        return entry | {"env_kwargs": entry.get("env_kwargs", {}) | given} if given else entry

    def asks_for_gpu(self) -> bool:
        return as_the_zoo_reads(self.others).device.startswith("cuda")


def as_the_zoo_reads(words: Sequence[str]) -> argparse.Namespace:
    """Parse the words with the parser of `rl_zoo3.train`."""
    register()
    from rl_zoo3.train import train

    parsers: list[argparse.ArgumentParser] = []

    def catch(parser: argparse.ArgumentParser) -> NoReturn:
        parsers.append(parser)
        raise StopIteration

    # The Zoo builds its parser inside `train`, so that is stopped where it would use it.
    with replaced(argparse.ArgumentParser, "parse_args", catch), suppress(StopIteration):
        train()
    (parser,) = parsers
    parser.allow_abbrev = parser.exit_on_error = False  # an abbreviation would slip past our own flags
    try:
        known, unknown = parser.parse_known_args(words)
    except (argparse.ArgumentError, NameError, SyntaxError) as error:
        raise ValueError(f"In the Zoo's arguments: {error}") from error
    if unknown:
        raise ValueError(f"The Zoo takes no argument {unknown[0]}. Spell flags in full, and give --vary for each key.")
    return known
