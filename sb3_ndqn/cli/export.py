"""`ndqn export`."""

from importlib.util import find_spec
from pathlib import Path

import click

from sb3_ndqn.cli.shared import model_argument
from sb3_ndqn.use.models import open_model


@click.command()
@model_argument
@click.option(
    "--onnx", "path", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file to write."
)
def export(model_path: Path, trust: bool, path: Path) -> None:
    """Write a model as ONNX, for use without torch.

    MODEL is a zip, or a run's folder. The file takes a batch of any size, scales and normalises it, and gives
    q_values and action. It is checked against onnxruntime before it is written.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ImportError("Exporting needs the onnx extra. Run: pip install 'sb3-ndqn[onnx]'")
    if path.suffix == ".zip":
        raise ValueError(f"{path} is named like a model, and might replace one. End the name with .onnx.")
    from sb3_ndqn.use.onnx_export import export_onnx

    result = export_onnx(open_model(model_path, trust=trust), path)
    click.echo(f"Wrote {path}. onnxruntime's Q-values are within {result['error']:.1e} of the model's.")
    for name, (kind, shape) in result["inputs"].items():
        click.echo(f"Input {name}: {kind} {shape}")
