"""Checks that the working tree trains to the same bits as a commit: both networks, and Adam's moments."""

import sys

from option_mixes import MIXES
from two_trees import commit_parser, sides

Bits = dict[str, tuple[str, tuple[int, ...], bytes]]


def trained_bits(name: str) -> Bits:
    parameters = MIXES[name].trained().get_parameters()
    tensors = dict(parameters["policy"])
    moments = parameters["policy.optimizer"]["state"]
    if not moments:
        raise RuntimeError("It made no update.")
    for index, state in moments.items():
        tensors |= {f"adam.{index}.{key}": state[key] for key in ("step", "exp_avg", "exp_avg_sq")}
    return {key: (str(t.dtype), tuple(t.shape), t.numpy().tobytes()) for key, t in tensors.items()}


def difference(old: Bits, new: Bits) -> str | None:
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return f"DIFFERENT in {len(keys)} of {len(old | new)} tensors, first in {keys[0]}" if keys else None


def main() -> None:
    commit, failures = commit_parser(__doc__).parse_args().commit, 0
    with sides(commit) as (old, new):
        runs = {name: (old.submit(trained_bits, name), new.submit(trained_bits, name)) for name in MIXES}
        for name, (before, after) in runs.items():
            errors = {commit: before.exception(), "the working tree": after.exception()}
            fault = "; ".join(f"FAILED under {side}: {error!r}" for side, error in errors.items() if error)
            fault = fault or difference(before.result(), after.result()) or ""
            failures += bool(fault)
            print(f"{name:32} {fault or f'same in {len(after.result())} tensors'}", flush=True)
    print(f"{len(MIXES) - failures} of {len(MIXES)} mixes are the same.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
