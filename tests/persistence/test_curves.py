from itertools import count
from types import SimpleNamespace

from stable_baselines3.common.logger import configure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

from sb3_ndqn.persistence.curves import Curves


def test_points_stay_in_order_when_a_run_resumes_within_a_second(tmp_path, monkeypatch):
    numbers = count(99, -1)  # the end of a file's name, which may sort either way, as "10" comes before "9"
    monkeypatch.setattr(event_file_writer, "_global_uid", SimpleNamespace(get=lambda: next(numbers)))
    state = None
    for step in range(3):
        logger = configure(str(tmp_path), ["tensorboard"])
        curves = Curves(SimpleNamespace(logger=logger))
        if state:
            curves.load_state_dict(state)
        logger.record("score", step)
        logger.dump(step)
        state = curves.state_dict()
        logger.close()
    points = EventAccumulator(str(tmp_path), purge_orphaned_data=False).Reload().Scalars("score")
    assert [point.step for point in points] == [0, 1, 2]
