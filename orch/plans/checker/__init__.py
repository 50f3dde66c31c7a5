"""The static checker. docs/checker.md gives the method and what it does not prove."""
