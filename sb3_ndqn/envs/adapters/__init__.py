"""Adapters from the envs that users have to the vector envs that SB3 can hold."""
