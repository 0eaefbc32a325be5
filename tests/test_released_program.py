"""Programs written for released versions still run."""

from importlib import import_module

import pytest

PROGRAM = "tests.fixtures.v1.program"
pytest.register_assert_rewrite(PROGRAM)


@pytest.mark.parametrize("part", import_module(PROGRAM).PARTS, ids=lambda part: part.__name__)
def test_the_first_releases_program_runs(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    part()
