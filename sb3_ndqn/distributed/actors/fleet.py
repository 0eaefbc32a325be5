"""Keeping a number of actors at work, and handing on their batches one at a time.

An actor plays a batch only when it is ordered to, which is when the learner takes its last. So no queue can grow.
No call is ever repeated, so a batch arrives once or never.
"""

import time
import warnings
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sb3_ndqn.acting.ladder import rung
from sb3_ndqn.config.kinds import Actors
from sb3_ndqn.distributed.actors.env_calls import Calls, EnvCalls
from sb3_ndqn.distributed.actors.hosts import Host, Hosts
from sb3_ndqn.distributed.actors.worker import Order, Parcel
from sb3_ndqn.distributed.ray_nodes import last_line
from sb3_ndqn.envs.source import EnvFailedError

_SECONDS_PER_LOOK = 0.2
_SECONDS_TO_CLOSE = 2
# In a row, of one actor. Machines come and go, so a death says less about the env than its own error does.
_MOST_FAULTS = {"failed": 5, "died": 25}
_STEPS_THAT_FORGIVE = 1000


def seconds_to_start(timeout: float) -> float:
    """Return how long an actor may take to import, build its env and compile the kernels."""
    return max(10 * timeout, 120)


@dataclass(eq=False)
class ActorLife:
    """One life of an actor. Its replacement has the same number, and new episodes."""

    number: int
    host: Host
    faults: Counter[str]  # that ended the short lives just before this one
    stage: str = "node"  # the Shell's method that it was last asked: "node", "start" or "play"
    asked_at: float | None = None  # None while its batch waits for the learner
    node: str = ""
    weights: object = None  # that it has been sent
    env_calls: int = 0  # that it has been sent
    steps: int = 0  # that it has sent


class Fleet:
    def __init__(
        self, hosts: Hosts, calls: EnvCalls, rng: np.random.Generator, while_waiting: list[Callable[[], None]]
    ) -> None:
        self.replaced = 0
        self._hosts = hosts
        self._calls = calls
        self._rng = rng
        self._while_waiting = while_waiting
        self._lives: list[ActorLife] = []
        self._parcels: deque[tuple[ActorLife, Parcel]] = deque()
        self._has_told_of_waiting = False

    @property
    def at_work(self) -> list[ActorLife]:
        return [life for life in self._lives if life.stage == "play"]

    def next_parcel(self, actors: Actors, order: Order, weights: object) -> tuple[ActorLife, Parcel]:
        """Return the batch that has waited longest. From now on, actors get this order and these shared weights."""
        self._timeout, self._order, self._weights = actors["timeout"], order, weights
        self._resize(actors["count"])
        self._look(0)
        while not self._parcels:
            for call in self._while_waiting:
                call()
            self._look(_SECONDS_PER_LOOK)
        life, parcel = self._parcels.popleft()
        self._send_on(life)
        return life, parcel

    def attend(self) -> None:
        """Call this often, as an actor that has answered in mid-batch stands still until it is heard."""
        if time.monotonic() > self._looked_at + _SECONDS_PER_LOOK:
            self._look(0)

    def close(self) -> None:
        self._resize(0)

    def _resize(self, count: int) -> None:
        if leaving := self._lives[count:]:
            del self._lives[count:]
            self._parcels = deque(each for each in self._parcels if each[0] not in leaving)
            self._hosts.dismiss([life.host for life in leaving], self._order.seconds + _SECONDS_TO_CLOSE)
        while len(self._lives) < count:
            self._lives.append(self._launch(len(self._lives), Counter()))

    def _launch(self, number: int, faults: Counter[str]) -> ActorLife:
        life = ActorLife(number, self._hosts.launch(), faults)
        self._ask(life, "node")
        return life

    def _ask(self, life: ActorLife, stage: str, *arguments: object) -> None:
        life.stage, life.asked_at = stage, time.monotonic()
        life.host.ask(stage, *arguments)

    def _send_on(self, life: ActorLife) -> None:
        at_work = self.at_work
        stamp = {"number": life.number} | rung(at_work.index(life), len(at_work), self._order.epsilon)._asdict()
        new_weights = None if life.weights is self._weights else self._weights
        self._ask(life, "play", self._order, stamp, self._new_calls(life), new_weights)
        life.weights = self._weights

    def _new_calls(self, life: ActorLife) -> Calls:
        calls, life.env_calls = self._calls.after(life.env_calls), self._calls.count
        return calls

    def _look(self, seconds: float) -> None:
        now = self._looked_at = time.monotonic()  # before waiting, so that the learner's pause is not held against one
        busy = {life: now - life.asked_at for life in self._lives if life.asked_at is not None}
        answering = self._hosts.answering([life.host for life in busy], seconds) if busy else []
        for life, waited in busy.items():
            if life.host in answering:
                self._hear(life)
            else:
                self._check_patience(life, waited)

    def _hear(self, life: ActorLife) -> None:
        match life.host.answer():
            case "died", error:
                advice = f"{error}: The env may crash its process, or memory may have run out. Try it with actors=0."
                self._replace(life, "died", "its process or its node has gone", advice)
            case "failed", traceback:
                self._hosts.dismiss([life.host], _SECONDS_TO_CLOSE)
                self._replace(life, "failed", f"its env raised {last_line(traceback)}", traceback)
            case "unfit", traceback:
                self._hosts.refuse(life.node, last_line(traceback))
                self._relaunch(life)
            case _, str(node):
                life.node = node
                seed = int(self._rng.integers(2**31 - 2**20))  # each env adds its index
                self._ask(life, "start", self._hosts.kit, seed, self._new_calls(life))
            case _, None:  # it has started, or is in mid-batch
                life.stage = "play"
                self._send_on(life)
            case _, parcel:
                self._parcels.append((life, parcel))
                life.asked_at = None
                life.steps += self._order.steps
                if life.steps >= _STEPS_THAT_FORGIVE:
                    life.faults.clear()

    def _check_patience(self, life: ActorLife, waited: float) -> None:
        limit = seconds_to_start(self._timeout) if life.stage == "start" else self._timeout + self._order.seconds
        if waited > limit and life.stage != "node":
            advice = f"If the env is only slow, raise the timeout of actors, which is {self._timeout:g}."
            self._replace(life, "failed", f"it did not answer for {limit:g} seconds", advice)
        elif waited > limit and not self._has_told_of_waiting:  # it has no process yet, so nothing hangs
            self._has_told_of_waiting = True
            warnings.warn(
                f"Only {len(self.at_work)} of {len(self._lives)} actors are at work. On a cluster each needs a "
                "free CPU on a node that can run it, so the others start when nodes join.",
                stacklevel=1,
            )

    def _replace(self, life: ActorLife, fault: str, cause: str, details: str) -> None:
        name = f"Actor {life.number}" + (f" on {self._hosts.name_of(life.node)}" if life.node else "")
        life.faults[fault] += 1
        if life.faults[fault] >= _MOST_FAULTS[fault]:
            raise EnvFailedError(f"{name} has {fault} {_MOST_FAULTS[fault]} times in a row, as {cause}.\n\n{details}")
        self._relaunch(life)
        self.replaced += 1
        warnings.warn(f"{name} is replaced, as {cause}.", stacklevel=1)

    def _relaunch(self, life: ActorLife) -> None:
        life.host.kill()
        self._lives[life.number] = self._launch(life.number, life.faults)
