"""From a plan and a placement to the program that both executors run."""
