"""The model of the env's reward: its stored form, its estimators, and their comparison on held-out episodes."""
