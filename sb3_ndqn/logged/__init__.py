"""Transitions that were logged earlier: reading them in pieces, checking them, and storing them in the replay."""
