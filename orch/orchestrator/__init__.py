"""Ray: clusters, placement, and the life of a run."""
