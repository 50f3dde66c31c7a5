"""The database. Callers get plain records: no row, transaction or SQL expression leaves this package."""
