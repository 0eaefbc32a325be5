"""From the replay to the weights: the Learner, its Objective and its engines."""
