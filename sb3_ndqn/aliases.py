"""Names for the dicts whose keys differ from one use to the next."""

from typing import Any

StateDict = dict[str, Any]  # what a file keeps of something: numbers, text, bytes and arrays, also in lists and dicts
Settings = dict[str, Any]  # keyword arguments, as users write them
Info = dict[str, Any]  # what an env tells beside its observation
