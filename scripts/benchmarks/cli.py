"""The command `scripts/bench`."""

import click

from benchmarks.compare import compare


@click.group(commands=[compare], context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def bench() -> None:
    """Measure a figure of docs/performance.md, or what a change does to the speed. Use an idle machine."""
