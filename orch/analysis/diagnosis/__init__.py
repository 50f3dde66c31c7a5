"""Finds bad nodes and links in stored runs."""
