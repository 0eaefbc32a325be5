"""Tasks on which exploring is hard, and wrappers that reward it."""
