"""Ops check their arguments and hand them to a back end. `minitorch_ut.ops` lists the public ones."""
