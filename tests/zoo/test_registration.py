import inspect
import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib
import pytest
from rl_zoo3.exp_manager import ExperimentManager

from sb3_ndqn.zoo.manager import NDQNManager
from tests.helpers import PONG, enjoy, python
from tests.manual import run_module

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "name",
    [
        *("setup_experiment", "read_hyperparameters", "create_log_folder", "create_callbacks", "create_envs"),
        *("_load_pretrained_agent", "_save_config", "learn", "save_trained_model", "objective"),
        *("_preprocess_hyperparams", "_preprocess_action_noise", "_maybe_normalize"),
    ],
)
def test_the_zoo_still_has_what_we_override(name):
    assert hasattr(ExperimentManager, name), f"This RL Zoo has no ExperimentManager.{name}: update sb3_ndqn/zoo"
    ours, theirs = (inspect.signature(getattr(cls, name)).parameters for cls in (NDQNManager, ExperimentManager))
    assert list(ours) == list(theirs)


def test_other_algorithms_keep_the_zoos_manager_and_subclasses_keep_their_own(tmp_path):
    class Own(ExperimentManager):
        pass

    assert type(ExperimentManager(None, "dqn", "CartPole-v1", str(tmp_path))) is ExperimentManager
    assert type(Own(None, "dqn", "CartPole-v1", str(tmp_path))) is Own
    assert type(Own(args=None, algo="ndqn", env_id="CartPole-v1", log_folder="")).__bases__ == (Own, NDQNManager)


def test_starting_python_imports_nothing_heavy(tmp_path):
    code = "import sys; print([name for name in ('_sb3_ndqn_hook', 'sb3_ndqn', 'numpy') if name in sys.modules])"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "['_sb3_ndqn_hook']"


def test_the_off_switch_and_registering_by_hand(tmp_path):
    code = "import sb3_ndqn as n; from rl_zoo3 import ALGOS as A; print('ndqn' in A); n.register(); print('ndqn' in A)"
    assert python("-c", code, cwd=tmp_path, env={"SB3_NDQN_NO_HOOK": "1"}).stdout.split()[-2:] == ["False", "True"]


def test_a_broken_install_only_warns(tmp_path):
    result = python("-c", "import sys; sys.modules['sb3_ndqn'] = None; import rl_zoo3.exp_manager", cwd=tmp_path)
    assert "sb3-ndqn could not register" in result.stderr


@pytest.fixture
def wheel_python(tmp_path):
    """An interpreter with the wheel unpacked into it, and our dependencies but not our editable install."""
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    python("-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    (site / "dependencies.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    return tmp_path / "venv/bin/python"


def test_a_wheel_trains_from_any_folder(wheel_python, tmp_path):
    command = [wheel_python, "-m", "rl_zoo3.train", "--algo", "ndqn", "-n", "1100"]
    command += ["-params", "backend:'torch'"]  # or it would compile the kernels again, for their new path
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    ours, installed = ({path.relative_to(root) for path in root.glob("sb3_ndqn/**/*.py")} for root in (CHECKOUT, site))
    assert installed == ours
    assert "site-packages/sb3_ndqn/hyperparams/ndqn.yml" in output
    assert (tmp_path / "logs/ndqn/CartPole-v1_1/CartPole-v1.zip").is_file()


def test_the_zoos_other_tools_open_a_tracked_pong_run(tmp_path, monkeypatch, capsys):
    run, short = ["--algo", "ndqn", "--env", PONG, "-f", "logs"], ["--env-kwargs", "max_num_frames_per_episode:200"]
    params = ["-params", "learning_starts:100", "n_envs:2"]
    python("-m", "rl_zoo3.train", *run, *short, "-n", 200, "--track", "--eval-episodes", 1, *params, cwd=tmp_path)
    assert list(tmp_path.glob("wandb/offline-run-*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert "Atari Episode Score" in enjoy(*run, "--load-best", "-n", 60)
    run_module("rl_zoo3.record_video", [*run, "-n", 10, "-o", "videos"])
    assert next(tmp_path.glob("videos/*.mp4")).stat().st_size > 1000
    capsys.readouterr()
    with matplotlib.rc_context():  # the Zoo's plots change the style
        run_module("rl_zoo3.cli", ["all_plots", "-a", "ndqn", "-e", "Pong", "-f", "logs", "--no-display"])
    assert "NDQN" in capsys.readouterr().out
