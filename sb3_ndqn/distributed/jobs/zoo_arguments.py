"""What follows `--`: the arguments for the Zoo. Those that a plan does not depend on are passed through unread."""

import io
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, Self

from sb3_ndqn.aliases import Settings
from sb3_ndqn.envs.recipes.recipe import import_packages
from sb3_ndqn.zoo.registration import register

_SET_BY_US = {
    **dict.fromkeys(("--algo", "--env", "-f", "--log-folder"), "Put it before the --."),
    "--seed": "Use --first-seed, before the --.",
    "--num-threads": "Use --threads, before the --.",
    **dict.fromkeys(("-optimize", "--optimize-hyperparameters"), "Use `ndqn tune`."),
    **dict.fromkeys(("-i", "--trained-agent", "-uuid", "--uuid"), "A job starts afresh, in a folder of its own."),
}
_PLANNED = ArgumentParser(add_help=False, exit_on_error=False)
_PLANNED.add_argument("-conf", "--conf-file", dest="conf")
_PLANNED.add_argument("-params", "--hyperparams", dest="params", nargs="+", action="extend", default=[])
_PLANNED.add_argument("-n", "--n-timesteps", dest="steps", type=int, default=-1)
_PLANNED.add_argument("--gym-packages", dest="packages", nargs="+", default=[])
_READ_AND_PASSED_ON = ArgumentParser(add_help=False, exit_on_error=False)
_READ_AND_PASSED_ON.add_argument("--device", default="auto")
_READ_AND_PASSED_ON.add_argument("--env-kwargs", nargs="+", default=[])


class ZooArguments(NamedTuple):
    conf: str | None
    params: list[str]  # each as "key:expression"
    steps: int
    packages: list[str]
    others: list[str]
    device: str  # this and the next are among the others too
    env_kwargs: Settings

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        if words and not words[0].startswith("-"):
            raise ValueError(f"{words[0]} follows no flag. Give --vary for each key.")
        for word in (word.partition("=")[0] for word in words):
            for flag, advice in _SET_BY_US.items():
                if word.startswith("-") and flag.startswith(word) and word != "-":  # the Zoo takes abbreviations
                    raise ValueError(f"A job takes no argument {word}. {advice}")
        try:
            planned, others = _PLANNED.parse_known_args(words)
            read, _ = _READ_AND_PASSED_ON.parse_known_args(others)
        except ArgumentError as error:
            raise ValueError(f"In the Zoo's arguments: {error}") from error
        env_kwargs = _evaluated("--env-kwargs", read.env_kwargs)
        return cls(**vars(planned), others=others, device=read.device, env_kwargs=env_kwargs)

    def with_settings(self, settings: Settings) -> Self:
        return self._replace(params=[*self.params, *(f"{key}:{value!r}" for key, value in settings.items())])

    def without_settings(self) -> Self:
        return self._replace(conf=None, params=[])

    def config_file(self) -> tuple[str, bytes] | None:
        """Return the suffix and the content of the -conf file, if that names a file."""
        path = Path(self.conf or "")
        return (path.suffix, path.read_bytes()) if path.is_file() else None

    def words(self) -> tuple[str, ...]:
        """Return all arguments but a -conf file, which travels by its content."""
        conf = ["-conf", self.conf] if self.conf and not Path(self.conf).is_file() else []
        params = ["-params", *self.params] if self.params else []
        packages = ["--gym-packages", *self.packages] if self.packages else []
        return (*self.others, *conf, *params, *packages, "-n", str(self.steps))

    def pinned(self) -> Settings:
        return _evaluated("-params", self.params)

    def entry(self, algo: str, env_id: str, for_trials: bool = False) -> Settings:
        """Return the settings that the Zoo would train with. Raises ValueError if it could not start."""
        register()
        from rl_zoo3.exp_manager import ALGOS, ExperimentManager

        import_packages({"env_id": env_id, "gym_packages": self.packages})
        if algo not in ALGOS:
            raise ValueError(f"The Zoo has no algorithm {algo!r}. The choices are: {', '.join(ALGOS)}.")
        settings: Settings = {"n_timesteps": self.steps, "hyperparams": self.pinned(), "config": self.conf}
        settings["optimize_hyperparameters"] = for_trials  # which get a shorter warm-up
        manager: Any = ExperimentManager(Namespace(), algo, env_id, "", **settings)
        with redirect_stdout(io.StringIO()):
            entry = manager.resolve_entry() if algo == "ndqn" else manager.read_hyperparameters()[0]
        return entry | {"env_kwargs": entry.get("env_kwargs", {}) | self.env_kwargs} if self.env_kwargs else entry


def _evaluated(flag: str, pairs: list[str]) -> Settings:
    """Read `KEY:PYTHON` words as the Zoo does."""
    from rl_zoo3.utils import StoreDict

    try:
        StoreDict([], "values")(None, parsed := Namespace(), pairs)
    except (NameError, SyntaxError) as error:
        raise ValueError(f"{flag} takes KEY:PYTHON, with text in inner quotes, as in \"a:'b'\": {error}") from error
    return parsed.values
