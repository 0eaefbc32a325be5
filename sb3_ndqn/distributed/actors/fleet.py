"""Keeping a number of actors at work, and handing on their batches one at a time.

An actor plays a batch only when it is ordered to, which is when the learner takes its last. So no queue can grow.
No call is ever repeated, so a batch arrives once or never.
"""

import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from sb3_ndqn.acting.ladder import Rung, rung
from sb3_ndqn.distributed.actors.hosts import Host, HostLostError, Hosts
from sb3_ndqn.distributed.actors.messages import Batch, Order
from sb3_ndqn.distributed.actors.original import Original
from sb3_ndqn.envs.source import EnvFailedError

_SECONDS_PER_LOOK = 0.2
_SECONDS_TO_CLOSE = 2
# In a row, of one actor. Machines come and go, so a death says less about the env than its own error does.
_MAX_FAILURES, _MAX_DEATHS = 5, 25
_STEPS_THAT_FORGIVE = 1000


def seconds_to_start(timeout: float) -> float:
    """Imports, the env and the kernels' compiler all come before the first step."""
    return max(10 * timeout, 120)


class Briefing(NamedTuple):
    """What the learner wants as things stand."""

    actors: int
    timeout: float
    order: Order  # with the epsilon of the schedule
    weights: object  # as the hosts share them


@dataclass(eq=False)
class Member:
    """One life of an actor. Its replacement has the same number, and new episodes."""

    number: int
    host: Host
    failures: int = 0  # of the env, in the short lives just before this one
    deaths: int = 0  # of their processes
    asked: Literal["node", "start", "play"] | None = None  # None while its batch waits for the learner
    asked_at: float = 0.0
    has_started: bool = False
    node: str = ""
    rung: Rung = Rung(1.0, explores=False)  # noqa: RUF009 (a tuple)
    weights: object = None
    env_calls: int = 0  # that it has been sent
    steps: int = 0  # that it has sent


class Delivery(NamedTuple):
    member: Member
    batch: Batch
    rung: Rung
    first_step: int  # in the member's life


class Fleet:
    def __init__(self, hosts: Hosts, original: Original, rng: np.random.Generator) -> None:
        self.replaced = 0
        self._hosts, self._original, self._rng = hosts, original, rng
        self._members: list[Member] = []
        self._deliveries: deque[Delivery] = deque()
        self._has_told_of_waiting, self._looked_at = False, 0.0

    @property
    def at_work(self) -> list[Member]:
        return [member for member in self._members if member.has_started]

    def next_delivery(self, briefing: Briefing, while_waiting: list[Callable[[], None]]) -> Delivery:
        """The batch that has waited longest."""
        self._briefing = briefing
        self._resize(briefing.actors)
        self._look(0)
        while not self._deliveries:
            for call in while_waiting:
                call()
            self._look(_SECONDS_PER_LOOK)
        delivery = self._deliveries.popleft()
        self._order(delivery.member)
        return delivery

    def attend(self) -> None:
        """Call it often. An actor that has answered in mid-batch stands still until it is heard."""
        if time.monotonic() > self._looked_at + _SECONDS_PER_LOOK:
            self._look(0)

    def close(self) -> None:
        self._resize(0)

    def _resize(self, count: int) -> None:
        if leaving := self._members[count:]:
            del self._members[count:]
            self._deliveries = deque(each for each in self._deliveries if each.member not in leaving)
            self._hosts.dismiss([member.host for member in leaving], self._briefing.order.seconds + _SECONDS_TO_CLOSE)
        while len(self._members) < count:
            self._members.append(self._launch(len(self._members)))

    def _launch(self, number: int, failures: int = 0, deaths: int = 0) -> Member:
        member = Member(number, self._hosts.launch(), failures, deaths)
        self._ask(member, "node")
        return member

    def _ask(self, member: Member, method: Literal["node", "start", "play"], *arguments: object) -> None:
        member.asked, member.asked_at = method, time.monotonic()
        member.host.ask(method, *arguments)

    def _order(self, member: Member) -> None:
        order, weights, at_work = self._briefing.order, self._briefing.weights, self.at_work
        member.rung = rung(at_work.index(member), len(at_work), order.epsilon)
        order = order._replace(epsilon=member.rung.epsilon, env_calls=self._news_for(member))
        self._ask(member, "play", order, None if member.weights is weights else weights)
        member.weights = weights

    def _news_for(self, member: Member) -> tuple[bytes, ...]:
        calls, member.env_calls = self._original.calls_after(member.env_calls), self._original.calls
        return calls

    def _look(self, seconds: float) -> None:
        now = self._looked_at = time.monotonic()  # before it, so that the learner's pause is not taken for an actor's
        if not (busy := [member for member in self._members if member.asked is not None]):
            return
        answering = self._hosts.answering([member.host for member in busy], seconds)
        for member in busy:
            if member.host not in answering:
                self._check_patience(member, now - member.asked_at)
                continue
            try:
                answer = member.host.answer()
            except HostLostError as error:
                self._replace_dead(member, str(error))
            else:
                self._hear(member, answer)

    def _hear(self, member: Member, answer: Any) -> None:
        if member.asked == "node":
            member.node, seed = answer, int(self._rng.integers(2**31 - 2**20))  # each env adds its index
            return self._ask(member, "start", self._hosts.kit, seed, self._news_for(member))
        kind, content = answer
        if kind == "unfit":
            self._hosts.refuse(member.node, content)
            self._replace(member, member.failures, member.deaths)
        elif kind == "failed":
            self._hosts.dismiss([member.host], _SECONDS_TO_CLOSE)
            self._replace_failed(member, f"its env raised {content.strip().splitlines()[-1]}", content)
        elif content is None:
            member.has_started = True
            self._order(member)
        else:
            self._deliveries.append(Delivery(member, content, member.rung, member.steps))
            member.asked, member.steps = None, member.steps + content.steps
            if member.steps >= _STEPS_THAT_FORGIVE:
                member.failures = member.deaths = 0

    def _check_patience(self, member: Member, waited: float) -> None:
        timeout, order = self._briefing.timeout, self._briefing.order
        if member.asked == "node":  # it has no process yet, so nothing hangs
            if waited > timeout and not self._has_told_of_waiting:
                self._has_told_of_waiting = True
                warnings.warn(
                    f"Only {len(self.at_work)} of {len(self._members)} actors are at work. On a cluster each needs a "
                    "free CPU on a node that can run it, so the others start when nodes join.",
                    stacklevel=1,
                )
        elif waited > (limit := seconds_to_start(timeout) if member.asked == "start" else timeout + order.seconds):
            advice = f"If the env is only slow, raise the timeout of actors, which is {timeout:g}."
            self._replace_failed(member, f"it did not answer for {limit:g} seconds", advice)

    def _replace_failed(self, member: Member, cause: str, details: str) -> None:
        if (failures := member.failures + 1) >= _MAX_FAILURES:
            raise EnvFailedError(f"{self._name(member)} has failed {failures} times in a row, as {cause}.\n\n{details}")
        self._replace(member, failures, member.deaths)
        self._tell(member, cause)

    def _replace_dead(self, member: Member, error: str) -> None:
        if member.deaths + 1 >= _MAX_DEATHS:
            raise EnvFailedError(
                f"{self._name(member)} has died {_MAX_DEATHS} times in a row ({error}). "
                "The env may crash its process, or memory may have run out. Try it with actors=0."
            )
        self._replace(member, member.failures, member.deaths + 1)
        self._tell(member, "its process or its node has gone")

    def _replace(self, member: Member, failures: int, deaths: int) -> None:
        member.host.kill()
        self._members[member.number] = self._launch(member.number, failures, deaths)

    def _tell(self, member: Member, cause: str) -> None:
        self.replaced += 1
        warnings.warn(f"{self._name(member)} is replaced, as {cause}.", stacklevel=1)

    def _name(self, member: Member) -> str:
        return f"Actor {member.number}" + (f" on {self._hosts.name_of(member.node)}" if member.node else "")
