"""What runs beside a GPU. Nothing here touches Ray or the database."""
