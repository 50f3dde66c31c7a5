"""What users call in their own processes: execute, the Communicator and dispatch."""
