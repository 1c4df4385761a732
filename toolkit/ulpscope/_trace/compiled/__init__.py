"""Judges what torch.compile really runs.

A trace follows the uncompiled code. `tracing.py` then holds the real run to that trace's reference, which
clears most versions with no compilation but the user's own. Otherwise `capture.py` takes dynamo's graphs,
`graph.py` puts a tap after each node, and `narrowing.py` has the user's backend compile that, judges each
node on the inputs that it received, and confirms a suspect by giving the rest eager's result in its place.
"""
