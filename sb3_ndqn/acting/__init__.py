"""How actions are chosen: in training by the Player, and for users by the Predictor."""
