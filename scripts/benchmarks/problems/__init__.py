"""The problems of the gauntlet, and the simple rule that a user might write for each."""
