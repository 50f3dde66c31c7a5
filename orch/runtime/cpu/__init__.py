"""The reference executor, in NumPy."""
