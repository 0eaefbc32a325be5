"""Tables of past decisions, as people export them: reading them, and turning their names into numbers and back."""
