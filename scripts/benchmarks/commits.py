"""For benchmarks that compare the working tree with a commit.

Each side's process imports the script again, so neither may import the package, or `common`, at its top.
"""

import argparse
import multiprocessing
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

WORKING_TREE = Path(__file__).resolve().parents[2]
FIRST_RELEASE = "3e69aba"


def commit_parser(description: str | None, default: str = FIRST_RELEASE) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--commit", default=default, metavar="REV", help="what the working tree is compared with")
    return parser


@contextmanager
def sides(commit: str) -> Iterator[tuple[ProcessPoolExecutor, ProcessPoolExecutor]]:
    """A process that has imported the commit's package, and one that has imported the working tree's."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        exported, spawn = Path(folder).resolve(), multiprocessing.get_context("spawn")
        export(commit, exported, "sb3_ndqn")
        old, new = (stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2))
        imports = {commit: old.submit(_import_from, exported), "working tree": new.submit(_import_from, WORKING_TREE)}
        for name, package in imports.items():
            print(f"{name}: {package.result()}", flush=True)
        yield old, new


def export(commit: str, folder: Path, *paths: str) -> None:
    archive = subprocess.run(["git", "archive", commit, "--", *paths], cwd=WORKING_TREE, capture_output=True)
    if archive.returncode:
        sys.exit(f"Cannot export {commit}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)


def _import_from(tree: Path) -> Path:
    sys.path.insert(0, str(tree))
    import sb3_ndqn

    package = Path(sb3_ndqn.__file__).resolve().parent
    if package != tree / "sb3_ndqn":
        raise ImportError(f"sb3_ndqn should come from {tree}, but came from {package}.")
    return package
