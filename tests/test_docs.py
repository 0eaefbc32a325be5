"""The manual is true: its code runs, its links lead somewhere, and its tables agree with the package."""

import ast
import inspect
import re
import shutil
import sys
from importlib import import_module

import gymnasium as gym
import pytest
from ale_py import roms
from markdown import Markdown
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import ControlFile, EpisodeLog, SnapshotCallback
from sb3_ndqn.config.options import DEFAULTS, OPTIONS
from sb3_ndqn.run import auto
from sb3_ndqn.run.problem import Problem
from scripts import options_page
from tests.manual import FENCE, PAGES, ROOT, blocks_of, commands_of, missing_lines, run_block

DOCS = ROOT / "docs"
WITH_CODE = [page for page in PAGES if any(block.is_run and block.language != "text" for block in blocks_of(page))]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    shutil.copy(roms.get_rom_path("pong"), "game.bin")
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    yield
    gym.registry.pop("Catch-v0", None)
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@each(WITH_CODE)
@pytest.mark.usefixtures("readers_folder")
@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_a_pages_code_runs_and_prints_what_it_shows(page, capsys):
    """CONTRIBUTING.md's code is the strict build of the site."""
    blocks, names = [block for block in blocks_of(page) if block.is_run], {"__name__": "__main__"}
    while blocks:
        block, shown = blocks.pop(0), ""
        while blocks and blocks[0].language == "text":
            shown += blocks.pop(0).code
        run_block(block, names, shows_output=bool(shown))
        assert not missing_lines(shown, printed := capsys.readouterr().out), printed[-3000:]


def test_commands_that_are_not_run_name_scripts_that_exist():
    unrun = [block.code for page in PAGES for block in blocks_of(page) if not block.is_run]
    scripts = {name for code in unrun for line in commands_of(code) for name in re.findall(r"scripts/[\w./]+", line)}
    assert scripts and not [name for name in scripts if not (ROOT / name).exists()]


def test_the_manual_names_each_benchmark_and_no_other():
    named = {name for page in PAGES for name in re.findall(r"scripts/bench (\w[\w-]*)", page.read_text())}
    commands = [path for path in ROOT.glob("scripts/benchmarks/*.py") if "@click.command" in path.read_text()]
    assert named == {path.stem.replace("_", "-") for path in commands}


def anchors_of(page):
    return set(re.findall(r'<h\d id="(.+?)"', Markdown(extensions=["toc"]).convert("\n".join(headings_of(page)))))


def headings_of(page):
    return re.findall(r"^#+ .+", FENCE.sub("", page.read_text()), re.M)


@each(PAGES)
def test_a_pages_links_lead_somewhere_as_plain_markdown(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)(.+?)\)", FENCE.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in DOCS.glob("*.md")} - {"index.md"}


def test_the_api_reference_has_every_public_name():
    modules = map(import_module, ("sb3_ndqn", "sb3_ndqn.callbacks", "sb3_ndqn.envs"))
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert set(re.findall(r"^::: (.+)", (DOCS / "api.md").read_text(), re.M)) == public


def test_the_tables_of_options_are_those_of_the_config():
    page = options_page.PAGE.read_text()
    assert page == options_page.with_tables(page), "Run scripts/options_page.py."
    assert set(re.findall(r"^\| \[?`(\w+)`", page, re.M)) >= OPTIONS.keys()


def test_each_option_is_an_argument_with_its_default_and_its_text():
    ours, theirs = inspect.signature(NDQN).parameters, inspect.signature(DQN).parameters
    assert {name: ours[name].default for name in OPTIONS} == DEFAULTS and ours.keys() <= {*OPTIONS, *theirs}
    assert ":param gamma: The discount" in NDQN.__doc__


def test_the_table_of_autos_budgets_is_true():
    rows = re.findall(r"^\| (\d.+) \|$", (DOCS / "auto.md").read_text(), re.M)
    names = "gamma", "learning_starts", "train_freq", "gradient_steps", "target_update_interval"
    assert rows
    for budget, *values in (map(float, row.replace(",", "").split("|")) for row in rows):
        chosen = auto.choose(Problem(gym.spaces.Box(0, 1, (4,))), budget)
        assert values == [*map(chosen.get, names), max(chosen["epsilon"])]


def settings_of(model, n_timesteps="none", callback=None):
    """In the words of the table of defaults."""
    callbacks = [] if callback is None else callback.callbacks
    kinds = set(map(type, callbacks))
    evaluation = next((callback for callback in callbacks if isinstance(callback, EvalCallback)), None)
    ours = {"snapshots": SnapshotCallback, "episode_log": EpisodeLog, "control_file": ControlFile}
    return vars(model) | {
        "n_timesteps": n_timesteps,
        "learning_rate": model.lr_schedule(1.0),
        "train_freq": model.train_freq.frequency,
        "net_arch": model.policy.net_arch,
        "seed": model.seed if model.seed is None else "random",
        "frame_stack": model.observation_space.shape[0] if len(model.observation_space.shape) == 3 else "none",
        "--eval-freq": "none" if evaluation is None else evaluation.eval_freq * model.n_envs,
        **{key: kind in kinds for key, kind in ours.items() if isinstance(model, NDQN)},
    }


def test_the_table_of_defaults_is_true_and_has_each_difference(zoo, monkeypatch):
    columns = [settings_of(algorithm("MlpPolicy", "FrozenLake-v1")) for algorithm in (DQN, NDQN)]
    monkeypatch.setattr(NDQN, "learn", lambda *args, **_: columns.append(settings_of(*args)))
    monkeypatch.setattr(NDQN, "save", lambda *_: None)
    zoo(env="BreakoutNoFrameskip-v4")

    rows = re.findall(r"^\| `([\w-]+)` \| (.+) \|$", (DOCS / "defaults.md").read_text(), re.M)
    table = {
        name: [ast.literal_eval(cell.strip("`")) if "`" in cell else cell for cell in cells.split(" | ")]
        for name, cells in rows
    }
    assert table == {name: [column.get(name, "none") for column in columns] for name in table}
    unlisted = inspect.signature(NDQN).parameters.keys() - table.keys() - {"policy", "env", "policy_kwargs"}
    assert not [name for name in unlisted if len({repr(column.get(name)) for column in columns[1:]}) > 1]
