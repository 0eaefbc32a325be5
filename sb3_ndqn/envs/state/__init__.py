"""The state of envs, which a snapshot saves and a resume restores."""
