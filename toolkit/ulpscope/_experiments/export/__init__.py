"""Tolerances and cases as code that runs without ulpscope."""
