"""Runs collectives on a caller's own arrays, in the caller's processes: `execute` and the `Communicator`."""
