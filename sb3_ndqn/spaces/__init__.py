"""Observations, actions and action masks: their forms, and the checks of what an env or a user gives."""
