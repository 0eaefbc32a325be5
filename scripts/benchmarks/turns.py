"""Timing contenders in turns, so that a drift in the machine's speed hits all of them alike."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from typing import Any

Turn = Callable[[], float]  # does one round's work, and returns its rate

_turn: Turn  # of the one contender in this process


def take_turns(builders: Mapping[str, Callable[[], Turn]], rounds: int) -> dict[str, list[float]]:
    """Build each contender in a process of its own, and return its rate in each round.

    NDQN stops the allocator from giving memory back, which would also speed up a peer in its process.
    """
    rates: dict[str, list[float]] = {name: [] for name in builders}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in builders}
        for name, process in processes.items():
            process.submit(_warm_up, builders[name]).result()
        order = list(builders)
        for _ in range(rounds):
            for name in order:
                rates[name].append(processes[name].submit(_take_turn).result())
            order.reverse()
    return rates


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def ratios(rates: list[float], baseline: list[float]) -> list[float]:
    return [rate / other for rate, other in zip(rates, baseline, strict=True)]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """Return the wall time of one call."""
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def _warm_up(builder: Callable[[], Turn]) -> None:
    global _turn
    _turn = builder()
    _turn()


def _take_turn() -> float:
    return _turn()
