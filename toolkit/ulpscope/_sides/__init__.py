"""The code under test: a function here, a function in another process, or a stored result."""
