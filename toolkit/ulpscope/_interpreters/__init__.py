"""Runs a user's function another way: in float64, on Arb balls, or step by step."""
