"""The explorer: thin wiring between ipywidgets and an Exploration."""
