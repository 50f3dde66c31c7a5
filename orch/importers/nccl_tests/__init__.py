"""Reads what nccl-tests printed, or wrote with -J, and stores each test as a run."""
