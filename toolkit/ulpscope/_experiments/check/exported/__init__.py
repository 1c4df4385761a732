"""The test that a check exports: its failures, and a few cases chosen to catch mutants of the reference."""
