"""One family of operators per module. Each declares `OPERATORS`."""
