"""Many trials of one spec: sweeps, tolerances, searches and recordings."""
