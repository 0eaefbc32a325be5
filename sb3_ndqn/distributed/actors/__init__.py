"""Transitions from actors: processes on Ray that each play copies of the env, as in Ape-X (2018)."""
