"""What a policy would have earned on logged episodes, and how far that can be known."""
