import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ndqn import validate
from tests.helpers import ScriptedEnv, small_model


def paying(*scores):
    return ScriptedEnv(*[(0, (0, score, True, False)) for score in scores])


def test_the_gap_and_its_interval_by_hand():
    """The standard errors are 1 and 2, and Student's t for two games is 12.706."""
    found = validate(small_model(env=paying(0)), paying(99, 101), paying(48, 52), games=2)
    assert found == pytest.approx((100, 50, 50, 12.706 * 5**0.5), rel=1e-4)
    assert str(found) == "Training 100, validation 50, gap 50 ± 28. The model does clearly worse on the validation env."


def test_the_models_own_env_is_left_alone():
    model = small_model(env=paying(0))
    with pytest.raises(ValueError, match="Pass a new copy"):
        validate(model, model.get_env(), paying(1))


def test_a_normalised_model_needs_frozen_statistics():
    def normalised(**settings):
        return VecNormalize(DummyVecEnv([lambda: paying(3)]), **settings)

    model, frozen = small_model(env=normalised()), {"training": False, "norm_reward": False}
    for wrong in (paying(3), normalised()):
        with pytest.raises(ValueError, match="its own statistics"):
            validate(model, normalised(**frozen), wrong)
    assert validate(model, normalised(**frozen), normalised(**frozen), games=2).validation == 3
