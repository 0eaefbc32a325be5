"""Reads the manual's code blocks, and runs them in this process as a reader would, but briefly."""

import re
import runpy
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ndqn import NDQN
from sb3_ndqn.cli import main
from tests.distributed.hosts_in_process import Hosts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.M)
_STEPS_PER_ENV = 8
_STEPS_PER_ENV_FOR_A_LOG = 64  # enough for episodes to end


class Block(NamedTuple):
    is_run: bool
    language: str
    code: str


class RayWouldStart(Exception):
    pass


def blocks_of(page):
    return [Block(not marked, language, code) for marked, language, code in FENCE.findall(page.read_text())]


def commands_of(code):
    return [line for line in code.replace("\\\n", " ").splitlines() if shlex.split(line, comments=True)]


def run_block(block, names, shows_output):
    """`names` holds the variables that a page's blocks share."""
    with _short_training(_STEPS_PER_ENV_FOR_A_LOG if shows_output else _STEPS_PER_ENV):
        if named := re.match(r"# (\w+\.(?:py|yml))\n", block.code):
            Path(named[1]).write_text(block.code)
        elif block.language == "python":
            exec(block.code, names)
        else:
            assert block.language == "sh", f"Nothing would check this block:\n{block.code}"
            for command in commands_of(block.code):
                _run_command(command, shows_output)


def missing_lines(shown, printed):
    """The lines of an example's output that the code did not print, whatever their numbers."""
    lines = {_without_numbers(line) for line in printed.splitlines()}
    return [line for line in shown.splitlines() if line != "..." and _without_numbers(line) not in lines]


def _without_numbers(line):
    return " ".join(re.sub(r"(?<![\w.])-?\d[\d.]*(e[-+]\d+)?|-{3,}", "#", line).split())


@contextmanager
def _short_training(steps_per_env):
    setup, learn, learn_offline = BaseAlgorithm._setup_learn, NDQN.learn, NDQN.learn_offline

    def setup_briefly(model, total_timesteps, *args):
        model.learning_starts = model.n_envs * 4  # so that there are updates
        model.batch_size = 8
        return setup(model, min(total_timesteps, model.n_envs * steps_per_env), *args)

    def learn_and_log(model, total_timesteps, callback=None, log_interval=4, *args, **kwargs):
        return learn(model, total_timesteps, callback, model.n_envs, *args, **kwargs)

    def learn_offline_briefly(model, updates, *args, **kwargs):
        return learn_offline(model, min(updates, steps_per_env), *args, **kwargs)

    with (
        patch("sb3_ndqn.distributed.actors.source.on_ray", Hosts().on_ray),
        patch.object(NDQN, "learn_offline", learn_offline_briefly),
        patch.object(BaseAlgorithm, "_setup_learn", setup_briefly),
        patch.object(NDQN, "learn", learn_and_log),
    ):
        yield


def _run_command(command, shows_output):
    match shlex.split(command, comments=True):
        case ["python", "-m", "rl_zoo3.train", *words]:
            run_module("rl_zoo3.train", _short_zoo_run(words, shows_output))
        case ["python", "-m", "rl_zoo3.enjoy" | "rl_zoo3.record_video" as module, *words]:
            run_module(module, [*words, "-n", "3"])
        case ["ndqn", "sweep" | "tune" as name, *words]:
            with patch("sb3_ndqn.cli.cluster.Cluster.connected", side_effect=RayWouldStart), suppress(RayWouldStart):
                main([name, *words], "ndqn", standalone_mode=False)
        case ["ndqn", name, *words]:
            short = {"eval": ["--episodes", "2", "--max-frames", "7"], "play": ["--max-frames", "8", "--delay", "20"]}
            main([name, *words, *short.get(name, [])], "ndqn", standalone_mode=False)
        case ["mkdocs", *words]:
            run_module("mkdocs", [*words, "--config-file", ROOT / "mkdocs.yml", "--site-dir", Path.cwd() / "site"])
        case ["echo", *_]:
            subprocess.run(command, shell=True, check=True)
        case _:
            raise AssertionError(f"Teach tests/manual.py to run this command, or mark its block: {command}")


def _short_zoo_run(words, shows_output):
    words = [*words, "--eval-episodes", "1", "--n-trials", "1", "--num-threads", "1", "--seed", "1"]
    if shows_output:
        words += ["--eval-freq", "400"]
    if re.search("NoFrameskip|ALE/|AtariRom", words[words.index("--env") + 1]):
        words = _with_value(words, "--env-kwargs", "max_num_frames_per_episode:200")
        words = _with_value(words, "-params", "n_envs:1")
    return [*words, "-n", str(_STEPS_PER_ENV), "--n-evaluations", "1"] if "-optimize" in words else words


def _with_value(words, flag, value):
    """A second such flag would replace the first."""
    after = words.index(flag) + 1 if flag in words else None
    return [*words, flag, value] if after is None else [*words[:after], value, *words[after:]]


def run_module(module, words):
    with patch.object(sys, "argv", [module, *map(str, words)]):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as stop:
            assert not stop.code
