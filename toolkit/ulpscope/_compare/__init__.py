"""How two arrays differ, in ULPs and against a tolerance."""
