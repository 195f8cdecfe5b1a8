"""Spaces as arrays, tables of transitions, the transition store and log formats."""
