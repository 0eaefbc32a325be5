"""Atari games, played without a stack of wrappers."""
