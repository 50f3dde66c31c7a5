"""What a search tries, who wins where, and the file that carries the winners."""
