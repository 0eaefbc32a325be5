"""Storing transitions, and drawing batches of n-step returns from them."""
