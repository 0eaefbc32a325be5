"""OpenCV, which only those who work on images need."""

from functools import cache
from types import ModuleType


@cache
def opencv() -> ModuleType:
    """Import OpenCV on first use, so that vector tasks and prediction run without it."""
    try:
        import cv2
    except ImportError as error:
        raise ImportError(
            f"Training on images needs OpenCV, which failed to import: {error}. On a machine without libGL, run "
            "`pip install --force-reinstall --no-deps opencv-python-headless`."
        ) from error
    return cv2
