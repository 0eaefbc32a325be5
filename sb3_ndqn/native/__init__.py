"""The compiled backend: updates and Q-values on the CPU, computed in torch's own memory."""
