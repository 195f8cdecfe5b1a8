"""Tests of a model on its own data: whether the observation is Markov, the class fits, and the data suffice."""
