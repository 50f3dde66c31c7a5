"""Runs a program in this process. Nothing here knows of Ray or the database."""
