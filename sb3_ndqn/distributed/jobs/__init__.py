"""Sweeps and searches on Ray."""
