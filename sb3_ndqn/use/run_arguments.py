"""The command line of a Zoo run, which its args.yml records with tags for Python objects."""

from pathlib import Path
from typing import Any

import yaml

from sb3_ndqn.aliases import Settings
from sb3_ndqn.encoding.gate import Gate, RefusedError
from sb3_ndqn.encoding.references import Reference


def evaluation_kwargs(model_path: Path, env_id: str, trust: bool) -> Settings | None:
    """Read the `--eval-env-kwargs` of the run in whose folder a model lies, if it had any."""
    path = model_path.parent / env_id.replace("/", "-") / "args.yml"
    if not path.is_file():
        return None
    gate = Gate(path, trust)
    arguments = yaml.load(path.read_bytes(), yaml.UnsafeLoader if trust else _InertLoader)
    if not isinstance(arguments, dict):
        raise ValueError(f"{path} is damaged, so the run's evaluation env is unknown. Delete it to use training's.")
    try:
        return gate.admit(arguments.get("eval_env_kwargs"))
    except RefusedError as error:
        raise gate.explained(error, "its eval_env_kwargs", "Copy the zip out of its folder to do without.") from error


class _InertLoader(yaml.SafeLoader):
    """Builds tuples and the Zoo's ordered dict. Any other Python object is only named."""

    def construct_python(self, tag: str, node: Any) -> object:
        if tag == "tuple":
            return tuple(self.construct_sequence(node, deep=True))
        if tag == "object/apply:collections.OrderedDict":
            return dict(*self.construct_sequence(node, deep=True))
        return Reference("pickle", tag.rpartition(":")[2])


_InertLoader.add_multi_constructor("tag:yaml.org,2002:python/", _InertLoader.construct_python)
