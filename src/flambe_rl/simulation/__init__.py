"""Envs behind one interface: validation, checks of their instances, rollouts and workers."""
