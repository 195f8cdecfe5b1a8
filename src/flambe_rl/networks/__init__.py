"""Neural networks: forward passes in NumPy, and training in JAX."""
