import pytest
import torch as th

from sb3_ndqn import NDQN
from tests.helpers import small_model, weights


def no_loss(sample, q_values):
    return 0 * q_values.sum(dim=1)


@pytest.mark.parametrize(
    "path", [{"backend": "torch"}, {"backend": "native"}, {"backend": "native", "extra_loss": no_loss}]
)
def test_it_equals_the_decay_of_adamw(path):
    adamw = {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 2}}
    ours, reference, without = (
        weights(small_model(learning_rate=0.01, **path, **options).learn(30))
        for options in ({"weight_decay": 2}, {"policy_kwargs": adamw}, {})
    )
    assert th.allclose(ours, reference, atol=1e-5)
    assert not th.allclose(ours, without, atol=1e-3)


def test_it_spares_frozen_layers_under_any_optimiser():
    model = small_model(
        learning_rate=0.5, weight_decay=1, max_grad_norm=1e-20, policy_kwargs={"optimizer_class": th.optim.SGD}
    )
    model.learn(8)
    frozen, trained, *_ = model.q_net.parameters()
    frozen.requires_grad_(False)
    before = frozen.clone(), trained.detach().clone()
    model.train(2, 8)
    assert th.equal(frozen, before[0])
    assert th.allclose(trained, before[1] / 4)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, 0.3), ({"noisy": True}, 0), ({"policy_kwargs": {"net_arch": [8]}}, 0), ({"weight_decay": 0.1}, 0.1)],
)
def test_auto_decays_only_the_layers_that_it_knows(given, expected):
    assert NDQN("auto", "CartPole-v1", **given).learn(1).weight_decay == expected
