"""The transition model interface, the function classes behind it, and the reward model."""
