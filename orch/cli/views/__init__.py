"""How records look in the terminal."""
