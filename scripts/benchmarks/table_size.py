"""The time and memory that it takes to get a large CSV file into a model's replay."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import duckdb

from benchmarks.options import length_option, scaled
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN, read_table

FEATURES = ["a", "b", "c", "plan"]
WEEKS = 20


def write(path: Path, rows: int) -> None:
    """The rows come by date, so that each episode is spread over the whole file."""
    customers = max(rows // WEEKS, 1)
    numbers = ", ".join(f"round(random(), 4) AS {name}" for name in ("a", "b", "c", "reward"))
    names = "['basic', 'gold'][1 + (random() < 0.5)::INT] AS plan, ['mail', 'none'][1 + (random() < 0.5)::INT] AS offer"
    places = f"range % {customers} AS customer, DATE '2026-01-05' + 7 * (range // {customers})::INT AS day"
    duckdb.execute(f"COPY (SELECT {places}, {numbers}, {names} FROM range({rows})) TO ?", [str(path)])


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def measure(path: Path) -> Row:
    before, start = peak_megabytes(), time.process_time()
    data = read_table(path, FEATURES, "offer", "reward", "customer", "day")
    row: Row = {"rows": len(data), "CPU seconds to read": time.process_time() - start}
    row |= {"MB to read": peak_megabytes() - before}
    NDQN.from_data(data, device="cpu")
    return row | {"CPU seconds in all": time.process_time() - start, "MB in all": peak_megabytes() - before}


@click.command()
@length_option
def table_size(length: float) -> None:
    """How reading a table grows with its rows. Memory is the peak, above that after the imports."""
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        path, rows = Path(folder, "log.csv"), []
        for count in (10**6, 10**7):
            pool.submit(write, path, scaled(count, length)).result()
            rows.append(pool.submit(measure, path).result())
    print_table(rows)
