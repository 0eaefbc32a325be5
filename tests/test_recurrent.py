import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SnapshotCallback
from sb3_ndqn.replay.sequences import cut_into_runs
from tests.callbacks.test_snapshots import SavingEnv, interrupt
from tests.helpers import IMAGE, VECTOR, NoiseEnv, small_model, weights
from tests.masked_envs import MethodMaskEnv

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact")
MEMORY = {"size": 6, "length": 4, "burn_in": 3}


def recurrent(space=VECTOR, **options):
    return small_model(space, **{"recurrent": MEMORY, "learning_rate": 0.01} | options)


def test_stretches_are_cut_where_episodes_end():
    # Step 0 warms up, steps 1 and 2 are learnt from, and step 3 gives a target.
    layout = cut_into_runs(np.array([[1, 0, 0, 0], [0, 1, 0, 0]], bool), slice(1, 3), n_steps=2)
    assert layout.first.tolist() == [1, 4, 6]  # nothing is learnt from the episode of step 0
    assert layout.steps.tolist() == [1, 2, 3, 3, 4, 5, 5, 6, 7, 7]
    assert np.flatnonzero(layout.is_next).tolist() == [3, 6, 9]
    assert (layout.now.tolist(), layout.after.tolist()) == ([0, 1, 5, 7], [2, 3, 6, 9])
    assert (layout.longest, layout.places.tolist()) == (4, [0, 3, 6, 9, 1, 4, 7, 2, 5, 8])


def played(network, observations, state):
    """The Q-values after the last of the observations, taken one step at a time."""
    for obs in observations:
        q_values, state = network.step(th.from_numpy(obs[None].copy()), state)
    return q_values[0, 0]


@pytest.mark.parametrize(("n_envs", "buffer_size", "n_steps", "double"), [(1, 500, 1, False), (2, 34, 3, True)])
def test_an_update_has_the_errors_of_playing_each_step_from_the_stored_state(n_envs, buffer_size, n_steps, double):
    env = make_vec_env(MethodMaskEnv, n_envs)
    options = {"buffer_size": buffer_size, "n_steps": n_steps, "double": double, "prioritized": True, "gamma": 0.5}
    model = recurrent(env=env, target_update_interval=1000, **options).learn(60)
    run, buffer = model.training_run, model.replay_buffer
    sample, updates = run.replay.draw(40), run.learner._updates
    (job,) = updates.jobs_for(updates.torch, sample, 1, np.random.default_rng(0))
    engine, objective, _, inputs, lesson = job.args
    errors = updates._eager_losses(engine, objective, inputs, lesson).errors

    size, newest, wanted = buffer.size(), (buffer.pos - 1) % buffer.buffer_size, []
    observations, following = buffer.observations, buffer.next_observations
    for index, cell in enumerate(sample.cells.indices):
        row, env = divmod(cell, n_envs)
        first, last, allowed = row, row, MEMORY["burn_in"] + index % MEMORY["length"]
        while row - first < allowed and not (buffer.dones[(first - 1) % size, env] or (first - 1) % size == newest):
            first -= 1
        while last - row < n_steps - 1 and not (buffer.dones[last % size, env] or last % size == newest):
            last += 1
        state = th.from_numpy(buffer.table["states"][[first % size], env]).float()
        seen = [*observations[np.arange(first, last + 1) % size, env], following[last % size, env]]
        target = played(model.q_net_target, seen, state)
        chooser = played(model.q_net, seen, state) if double else target
        backup = target[chooser.masked_fill(sample.next_illegal[index], -th.inf).argmax()]
        value = played(model.q_net, seen[: row - first + 1], state)[sample.actions[index]]
        wanted.append(
            (value - sample.rewards[index] - sample.discounts[index] * (1 - sample.dones[index]) * backup).item()
        )
    assert errors.tolist() == pytest.approx(wanted, abs=1e-5)


def test_the_stored_state_is_that_of_acting_and_is_zero_at_an_episodes_start():
    model = recurrent(learning_starts=100).learn(20)  # random actions move the state on too
    states = model.replay_buffer.table["states"][:20, 0]
    assert np.flatnonzero(~states.any(axis=1)).tolist() == [0, 7, 14]
    state = None
    for obs in model.replay_buffer.observations[7:10, 0]:
        _, state = model.predict(obs, state, deterministic=True)
    assert np.concatenate(state, axis=2)[0, 0] == pytest.approx(states[10], abs=1e-3)


def test_a_sequence_has_one_weight_and_one_priority():
    model = recurrent(prioritized={"alpha": 1, "epsilon": 1e-12}).learn(40)
    replay = model.training_run.replay
    sample = replay.draw(8)
    assert [len(set(each.tolist())) for each in sample.weights.view(2, 4)] == [1, 1]
    replay.reprioritise(sample.cells._replace(indices=sample.cells.indices[:4]), np.float32([0, 0, 0, 4]))
    assert model.replay_buffer.sampler.state_dict()["weights"][sample.cells.indices[:4]] == pytest.approx([3.7] * 4)


def test_predict_carries_the_state_as_recurrent_ppo_does(tmp_path):
    recurrent().save(tmp_path / "model")
    model, obs = NDQN.load(tmp_path / "model", recurrent=MEMORY | {"burn_in": 9}), np.float32([[1, 0, -1]] * 2)
    _, first = model.predict(obs, deterministic=True)
    assert [part.shape for part in first] == [(1, 2, 6)] * 2
    starts = np.array([True, False])
    for predict in (model.predict, model.policy.predict):
        (_, own), (_, second) = predict(obs), predict(obs, first, starts)
        assert np.allclose(own, first, atol=1e-6)  # the policy computes on torch, and the model on the kernels
        assert [np.array_equal(second[0][0, env], own[0][0, env]) for env in (0, 1)] == [True, False]
    fresh, later = model.q_values(obs), model.q_values(obs, first, starts)
    assert np.array_equal(later[0], fresh[0]) and not np.array_equal(later[1], fresh[1])
    assert np.ndim(model.predict(obs[0])[0]) == 0
    assert evaluate_policy(model, make_vec_env(NoiseEnv, 2), 2, return_episode_rewards=True)[1] == [7, 7]
    with pytest.raises(ValueError, match=r"For 1 observations, state must be two arrays of shape \(1, 1, 6\)"):
        model.predict(obs[0], first)


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (VECTOR, {"autoscale": True, "prioritized": True, "torso": "mlp", "munchausen": True, "buffer_size": 20}),
        (VECTOR, {"parallel": True, "noisy": True, "head": "iqn", "double": False, "bonus": "counts"}),
        (IMAGE, {"torso": "compact", "center_frames": True, "augment": True, "head": "c51", "precision": "bf16"}),
    ],
)
def test_it_combines_and_resumes_exactly(space, options, tmp_path):
    def build():
        env = make_vec_env(lambda: SavingEnv(space), 2)
        return recurrent(space, env=VecNormalize(env) if "parallel" in options else env, **options)

    whole = build()
    before = whole.q_net.memory.lstm.weight_hh_l0.clone()
    assert not th.equal(whole.learn(40).q_net.memory.lstm.weight_hh_l0, before)
    interrupt(build(), tmp_path, 40, 22)
    assert th.equal(weights(build().learn(40, SnapshotCallback(tmp_path, resume=True))), weights(whole))


def test_it_obeys_masks():
    model = recurrent(env=MethodMaskEnv(), exploration_final_eps=0).learn(40)
    assert model.predict(np.zeros(3, np.float32), action_masks=np.arange(9) == 4)[0] == 2


@pytest.mark.parametrize("other", [{"ensemble": 2}, {"compile": True}, {"replay_buffer_class": ReplayBuffer}])
def test_what_it_cannot_do_is_refused_by_name(other):
    with pytest.raises(ValueError, match="recurrent"):
        recurrent(**other)


def test_multi_discrete_observations_can_be_remembered():
    space = gym.spaces.MultiDiscrete([2, 3])
    model = small_model(space, recurrent={"size": 2, "length": 2, "burn_in": 1}).learn(16)
    assert model.q_values(space.sample()).shape == (3,)
