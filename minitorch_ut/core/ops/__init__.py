"""Ops check their arguments and call a back end. `minitorch_ut.ops` lists the public ones."""
