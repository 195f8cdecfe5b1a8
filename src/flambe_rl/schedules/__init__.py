"""Schedules: which episodes each round of Algorithm 1 runs."""
