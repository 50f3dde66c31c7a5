"""A module for each kind of work, and what those share."""
