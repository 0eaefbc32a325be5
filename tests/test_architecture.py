"""The rules of docs/architecture.md."""

import ast
import re
from pathlib import Path

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import sb3_ndqn
from sb3_ndqn.networks import torch_private

PACKAGE = Path(sb3_ndqn.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
# Each may import those after it.
ORDER = """cli distributed.jobs __init__ zoo report callbacks use ndqn distributed run persistence policies estimation
    logged envs learning acting native replay networks encoding config transition infos spaces devices cores
    log_failures overrides aliases""".split()  # noqa: SIM905


def place_of(parts):
    """The entry of ORDER that a module's path lies in."""
    return next((name for name in (".".join(parts[:2]), *parts[:1]) if name in ORDER), "__init__")


def imported_places(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                root, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if root == "sb3_ndqn":
                    yield place_of(rest)


def files_with(pattern):
    return {path.as_posix() for path, text in SOURCES.items() if re.search(pattern, text)}


def is_own_attribute(node):
    return ast.unparse(node.value) in ("self", "super()")


def test_imports_run_one_way():
    backward = [
        f"{path} imports {place}"
        for path, text in SOURCES.items()
        for place in imported_places(text)
        if ORDER.index(place) < ORDER.index(place_of(path.with_suffix("").parts))
    ]
    assert not backward


def test_the_model_is_one_class():
    assert sb3_ndqn.NDQN.__bases__ == (OffPolicyAlgorithm,)


def test_no_other_module_touches_a_private_name_of_the_model():
    model = sb3_ndqn.NDQN("MlpPolicy", "CartPole-v1")
    private = {name for name in dir(model) if name.startswith("_") and not name.endswith("__")}
    assert {"_n_updates", "_last_obs", "_setup_learn"} <= private
    touched = [
        f"{path}:{node.lineno} {node.attr}"
        for path, text in SOURCES.items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute) and node.attr in private and not is_own_attribute(node)
        if path.name != "ndqn.py"
    ]
    assert not touched
    by_text = "|".join(private)
    assert not files_with(rf'(attr\(|replaced\()[\w.]+, "({by_text})"|vars\([\w.]+\)\["({by_text})"')


def test_the_models_file_stays_short():
    assert len(SOURCES[Path("ndqn.py")].splitlines()) <= 600


def test_other_libraries_insides_are_used_in_one_place_each():
    assert files_with(r"\b(th|torch|nn)(\.\w+)*\._[a-zA-Z]") == {"networks/torch_private.py"}
    assert files_with(r"\bray\._") == {"distributed/ray_private.py"}
    assert files_with("unittest") == set()


def test_torchs_private_names_still_do_what_we_need():
    first, second = th.zeros(2), th.tensor([6.0, 8])
    torch_private.lerp_each([first], [second], 0.5)
    torch_private.copy_each([second], [first])
    assert torch_private.norm_of_each([second])[0] == 5
    assert isinstance(th.nn.Dropout2d(), torch_private.DROPOUT)
