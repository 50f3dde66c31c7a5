"""The database. Callers get plain records, never rows."""
