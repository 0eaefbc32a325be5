"""The ways to train other than `learn`: from the user's own loop, and from the replay alone."""
