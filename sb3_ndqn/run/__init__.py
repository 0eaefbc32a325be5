"""The Run, which owns a model's training, and the drivers that step it."""
