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
    """Imports, the env and the kernels' compiler all come before the first step."""
    return max(10 * timeout, 120)


@dataclass(eq=False)
class Member:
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
        self._members: list[Member] = []
        self._parcels: deque[tuple[Member, Parcel]] = deque()
        self._has_told_of_waiting = False

    @property
    def at_work(self) -> list[Member]:
        return [member for member in self._members if member.stage == "play"]

    def next_parcel(self, actors: Actors, order: Order, weights: object) -> tuple[Member, Parcel]:
        """Return the batch that has waited longest. From now on, actors get this order and these shared weights."""
        self._timeout, self._order, self._weights = actors["timeout"], order, weights
        self._resize(actors["count"])
        self._look(0)
        while not self._parcels:
            for call in self._while_waiting:
                call()
            self._look(_SECONDS_PER_LOOK)
        member, parcel = self._parcels.popleft()
        self._send_on(member)
        return member, parcel

    def attend(self) -> None:
        """Call this often, as an actor that has answered in mid-batch stands still until it is heard."""
        if time.monotonic() > self._looked_at + _SECONDS_PER_LOOK:
            self._look(0)

    def close(self) -> None:
        self._resize(0)

    def _resize(self, count: int) -> None:
        if leaving := self._members[count:]:
            del self._members[count:]
            self._parcels = deque(each for each in self._parcels if each[0] not in leaving)
            self._hosts.dismiss([member.host for member in leaving], self._order.seconds + _SECONDS_TO_CLOSE)
        while len(self._members) < count:
            self._members.append(self._launch(len(self._members), Counter()))

    def _launch(self, number: int, faults: Counter[str]) -> Member:
        member = Member(number, self._hosts.launch(), faults)
        self._ask(member, "node")
        return member

    def _ask(self, member: Member, stage: str, *arguments: object) -> None:
        member.stage, member.asked_at = stage, time.monotonic()
        member.host.ask(stage, *arguments)

    def _send_on(self, member: Member) -> None:
        at_work = self.at_work
        stamp = {"number": member.number} | rung(at_work.index(member), len(at_work), self._order.epsilon)._asdict()
        new_weights = None if member.weights is self._weights else self._weights
        self._ask(member, "play", self._order, stamp, self._new_calls(member), new_weights)
        member.weights = self._weights

    def _new_calls(self, member: Member) -> Calls:
        calls, member.env_calls = self._calls.after(member.env_calls), self._calls.count
        return calls

    def _look(self, seconds: float) -> None:
        now = self._looked_at = time.monotonic()  # before waiting, so that the learner's pause is not held against one
        busy = {member: now - member.asked_at for member in self._members if member.asked_at is not None}
        answering = self._hosts.answering([member.host for member in busy], seconds) if busy else []
        for member, waited in busy.items():
            if member.host in answering:
                self._hear(member)
            else:
                self._check_patience(member, waited)

    def _hear(self, member: Member) -> None:
        match member.host.answer():
            case "died", error:
                advice = f"{error}: The env may crash its process, or memory may have run out. Try it with actors=0."
                self._replace(member, "died", "its process or its node has gone", advice)
            case "failed", traceback:
                self._hosts.dismiss([member.host], _SECONDS_TO_CLOSE)
                self._replace(member, "failed", f"its env raised {last_line(traceback)}", traceback)
            case "unfit", traceback:
                self._hosts.refuse(member.node, last_line(traceback))
                self._relaunch(member)
            case _, str(node):
                member.node = node
                seed = int(self._rng.integers(2**31 - 2**20))  # each env adds its index
                self._ask(member, "start", self._hosts.kit, seed, self._new_calls(member))
            case _, None:  # it has started, or is in mid-batch
                member.stage = "play"
                self._send_on(member)
            case _, parcel:
                self._parcels.append((member, parcel))
                member.asked_at = None
                member.steps += self._order.steps
                if member.steps >= _STEPS_THAT_FORGIVE:
                    member.faults.clear()

    def _check_patience(self, member: Member, waited: float) -> None:
        limit = seconds_to_start(self._timeout) if member.stage == "start" else self._timeout + self._order.seconds
        if waited > limit and member.stage != "node":
            advice = f"If the env is only slow, raise the timeout of actors, which is {self._timeout:g}."
            self._replace(member, "failed", f"it did not answer for {limit:g} seconds", advice)
        elif waited > limit and not self._has_told_of_waiting:  # it has no process yet, so nothing hangs
            self._has_told_of_waiting = True
            warnings.warn(
                f"Only {len(self.at_work)} of {len(self._members)} actors are at work. On a cluster each needs a "
                "free CPU on a node that can run it, so the others start when nodes join.",
                stacklevel=1,
            )

    def _replace(self, member: Member, fault: str, cause: str, details: str) -> None:
        name = f"Actor {member.number}" + (f" on {self._hosts.name_of(member.node)}" if member.node else "")
        member.faults[fault] += 1
        if member.faults[fault] >= _MOST_FAULTS[fault]:
            raise EnvFailedError(f"{name} has {fault} {_MOST_FAULTS[fault]} times in a row, as {cause}.\n\n{details}")
        self._relaunch(member)
        self.replaced += 1
        warnings.warn(f"{name} is replaced, as {cause}.", stacklevel=1)

    def _relaunch(self, member: Member) -> None:
        member.host.kill()
        self._members[member.number] = self._launch(member.number, member.faults)
