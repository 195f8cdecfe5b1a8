"""The learner: when to refit, which function class to use, and how well the data cover the states."""
