"""All that knows Ray: its start, its nodes, the agents' actors, Jobs and metrics."""
