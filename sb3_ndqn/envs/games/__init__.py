"""Games for two players, as envs for self-play."""
