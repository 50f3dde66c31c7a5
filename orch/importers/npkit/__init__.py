"""NPKit dumps."""
