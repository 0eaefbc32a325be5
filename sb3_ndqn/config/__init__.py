"""What a user asks for: the options, their types and the rules between them."""
