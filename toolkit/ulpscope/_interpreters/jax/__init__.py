"""The interpreter for JAX functions."""
