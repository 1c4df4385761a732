"""Arrays from dumps, tables and printed text, and failures from logs."""
