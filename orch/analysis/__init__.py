"""From plans and records to answers."""
