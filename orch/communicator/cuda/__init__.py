"""The part of the call path that needs CuPy: preparing a decision, and enqueueing it."""
