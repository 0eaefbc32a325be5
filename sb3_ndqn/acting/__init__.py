"""How actions are chosen: in training by the Actor, and for users by the Predictor."""
