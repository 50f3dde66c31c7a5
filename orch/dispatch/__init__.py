"""Which plan a call gets: the decision, the rules, and tunings with their file. All of it is pure."""
