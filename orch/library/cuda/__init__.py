"""The library's side that needs CuPy."""
