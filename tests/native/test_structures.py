"""A network shared by the rows of a table, and outputs in branches: the kernels against torch's modules."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_ndqn.native.inputs import NO_BACKGROUND
from sb3_ndqn.native.program import Program
from sb3_ndqn.networks.items import RowPooling
from sb3_ndqn.networks.operations import Operations, columns
from sb3_ndqn.networks.streams import DuelingStreams, make_stream
from tests.native.test_kernels import SIZES, assert_close, pick


def in_rows(count, numbers):
    return numbers.reshape(count, -1)


class Items(nn.Module):
    """Values each row of a table beside a summary of all. A row's first column says whether it is present."""

    def __init__(self, rows, features, width):
        super().__init__()
        self.rows, self.pooling = rows, RowPooling()
        self.each = nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width), nn.ReLU())
        self.context, self.own = nn.Linear(2 * width, width), nn.Linear(width, width)
        self.advantage = nn.Linear(width, 1)

    def forward(self, flat):
        table = flat.unflatten(1, (self.rows, -1))
        rows = self.each(table)
        context = self.context(self.pooling(rows, table[..., :1]))
        return self.advantage((self.own(rows) + context[:, None]).relu()).flatten(1)

    def state_operations(self, operations, source):
        table = operations.add("arrange", source, layer=partial(in_rows, self.rows))
        present = operations.add("arrange", table, layer=partial(columns, 0, 1))
        rows = operations.chain(self.each, table)
        context = operations.apply(self.context, self.pooling.state_operations(operations, rows, present))
        hidden = operations.add("relu", operations.add("add", operations.apply(self.own, rows), context))
        return operations.add("arrange", operations.apply(self.advantage, hidden), layer=partial(in_rows, 1))


def assert_passes_agree(module, inputs):
    operations, gradients = Operations(), {each: th.zeros_like(each) for each in module.parameters()}
    operations.apply(module, operations.add("join", "flat"))
    layer = SimpleNamespace(spaces={"flat": None}, image_keys=set(), flat_width=inputs.shape[1])
    program, wanted = Program(operations, layer, gradients), module(inputs).flatten(1)
    wanted.backward(d_outputs := th.randn_like(wanted))
    workspace = program.workspace(len(inputs), learns=True)
    for _ in range(2):  # the second pass finds what the first has left behind
        program.forward(workspace, inputs.numpy(), NO_BACKGROUND)
        workspace.results.gradient_rows(len(inputs))[:] = d_outputs
        program.backward(workspace, len(inputs))
        assert_close([workspace.results.rows(len(inputs))], [wanted], "outputs")
        assert_close(gradients.values(), [each.grad for each in gradients], "gradients")


@pytest.mark.parametrize("seed", range(12))
def test_a_network_shared_by_rows_agrees_with_torch(seed):
    rng, _ = np.random.default_rng(seed), th.manual_seed(seed)
    tables = th.randn(pick(rng, SIZES[1:5]), pick(rng, SIZES[:8]), pick(rng, SIZES[1:5]))
    tables[..., 0] = th.rand(tables.shape[:2]) < 0.6
    tables[0, :, 0] = 0
    assert_passes_agree(Items(*tables.shape[1:], pick(rng, SIZES[1:])), tables.flatten(1))


@pytest.mark.parametrize("seed", range(8))
def test_branches_agree_with_torch(seed):
    rng, _ = np.random.default_rng(seed), th.manual_seed(seed)
    branches, atoms = [pick(rng, SIZES[:6]) for _ in range(1 + seed)], pick(rng, [None, 3])
    streams = DuelingStreams(
        *(make_stream(7, [20], actions, atoms, nn.ReLU) for actions in (1, sum(branches))), branches
    )
    assert_passes_agree(streams, th.randn(pick(rng, SIZES), 7))
