"""Errors, messages, progress and files, which every other package uses."""
