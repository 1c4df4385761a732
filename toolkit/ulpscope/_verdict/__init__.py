"""One judgement: which side is wrong on one input, and why."""
