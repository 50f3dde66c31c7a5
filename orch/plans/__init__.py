"""Plans: the readers, the IR, the checker, lowering and the built-in algorithms."""
