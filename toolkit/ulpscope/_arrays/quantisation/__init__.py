"""Scaled low-bit formats: how a tensor is quantised, which ways are legitimate, and the usual mistakes."""
