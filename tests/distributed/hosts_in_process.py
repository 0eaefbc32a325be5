"""Stands in for Ray, so that actors run in the test's own process, and fail when it says so."""

import pickle
from contextlib import contextmanager
from copy import deepcopy

import numpy as np

from sb3_ndqn.distributed.actors import shell


class Host:
    def __init__(self):
        self.shell, self.state, self.question, self.batches = shell.Shell(), "alive", None, 0

    def ask(self, method, *arguments):
        assert self.question is None
        self.question = method, arguments

    def answer(self):
        (method, arguments), self.question = self.question, None
        if self.state == "dead":
            return "died", "ActorDiedError"
        answer = ("ok", "here") if method == "node" else pickle.loads(pickle.dumps(self.shell.call(method, *arguments)))
        self.batches += method == "play" and answer[0] == "ok" and answer[1] is not None
        return answer

    def kill(self):
        self.state = "dead"


class Hosts:
    def __init__(self):
        self.all, self.chance_of_answer = [], 1.0
        self.rng = np.random.default_rng(0)

    @contextmanager
    def on_ray(self, blueprint, actors, seconds_to_start):
        self.kit = shell.Kit(shell.edition(), [], blueprint)
        yield self

    @property
    def alive(self):
        return [host for host in self.all if host.state != "dead"]

    def launch(self):
        self.all.append(host := Host())
        return host

    def share(self, value):
        return deepcopy(value)

    def answering(self, hosts, seconds):
        return [host for host in hosts if host.state != "hung" and self.rng.random() < self.chance_of_answer]

    def name_of(self, node):
        return node

    def dismiss(self, hosts, seconds):
        for host in hosts:
            host.shell.call("close")
            host.kill()
