"""The spaces in files from SB3 before 2.0, which pickled those of OpenAI Gym. They are read without that package."""

from gymnasium import spaces

from sb3_ndqn.aliases import StateDict

GYM_ATTRIBUTES = ("low", "high", "dtype", "n", "start", "nvec", "spaces")  # all that is needed of such a space


def from_gym(kind: str, state: StateDict) -> spaces.Space:
    """Build Gymnasium's space from the class name and the attributes of Gym's."""
    match kind:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=state["dtype"])
        case "Discrete":
            return spaces.Discrete(state["n"], start=state.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Dict":
            return spaces.Dict(list(state["spaces"].items()))
    raise ValueError(f"Gym's {kind} space cannot be converted.")
