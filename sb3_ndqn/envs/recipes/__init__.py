"""What a model records of its env, so that it can build that env again."""
