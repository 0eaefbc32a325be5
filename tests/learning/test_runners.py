import os
import threading

import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback

from tests.helpers import small_model, weights


def train(threads, callback=None, **kwargs):
    th.set_num_threads(threads)
    return small_model(**{"parallel": True, "learning_rate": 0.01} | kwargs).learn(120, callback)


@pytest.mark.parametrize("gradient_steps", [1, 20])
def test_parallel_updates_hold_the_replay_ratio_and_do_not_depend_on_timing(gradient_steps):
    threaded, in_turn = (train(threads, gradient_steps=gradient_steps) for threads in (2, 1))
    assert th.equal(weights(threaded), weights(in_turn))
    optimizer_steps = next(iter(threaded.policy.optimizer.state.values()))["step"]
    assert optimizer_steps == threaded._n_updates == 28 * gradient_steps


def test_updates_run_on_another_thread_and_the_thread_count_is_restored():
    th.set_num_threads(2)
    model, seen = small_model(parallel=True), set()
    model.policy.optimizer.register_step_pre_hook(lambda *_: seen.add(threading.current_thread()))
    model.learn(40)
    assert len(seen) == 1
    assert threading.main_thread() not in seen
    assert th.get_num_threads() == 2


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Only Linux lets a program choose its cores.")
def test_the_learners_thread_leaves_a_core_to_the_main_thread_which_keeps_all():
    th.set_num_threads(2)
    model, allowed, seen = small_model(parallel=True), sorted(os.sched_getaffinity(0)), set()
    model.policy.optimizer.register_step_pre_hook(lambda *_: seen.update(os.sched_getaffinity(0)))
    model.learn(40)
    assert sorted(seen) == (allowed[1:] or allowed)
    assert sorted(os.sched_getaffinity(0)) == allowed


def test_predicting_and_saving_from_a_callback_change_nothing(tmp_path):
    def meddle(local, _):
        local["self"].predict(local["new_obs"])
        local["self"].save(tmp_path / "model")
        return True

    assert th.equal(weights(train(2, ConvertCallback(meddle))), weights(train(2)))


def test_an_error_on_the_learners_thread_reaches_the_caller():
    th.set_num_threads(2)
    model = small_model(parallel=True)
    model.policy.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(40)
    assert th.get_num_threads() == 2


@pytest.mark.parametrize("last_step", [50, None])
def test_the_end_of_training_sees_the_final_weights(last_step):
    class Watching(ConvertCallback):
        def _on_training_end(self):
            self.seen = weights(self.model)

    watching = Watching(lambda local, _: local["self"].num_timesteps != last_step)
    assert th.equal(weights(train(2, watching, gradient_steps=16)), watching.seen)


def test_a_users_layer_acts_in_evaluation_mode_and_learns_in_training_mode():
    seen = set()

    class Watching(th.nn.ReLU):
        def forward(self, features):
            seen.add((len(features), self.training))
            return super().forward(features)

    small_model(batch_size=7, policy_kwargs={"activation_fn": Watching}, epsilon=0).learn(40)
    assert seen == {(1, False), (7, True), (7, False)}  # the last is the target network
