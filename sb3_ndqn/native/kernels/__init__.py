"""Functions that Numba compiles. Importing them imports Numba, so that waits until a model needs them."""
