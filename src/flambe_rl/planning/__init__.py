"""The Bellman backup, and the policies and planners built on it."""
