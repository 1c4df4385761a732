"""Fits rtol and atol to many draws, and measures their false alarms and the bugs they catch."""
