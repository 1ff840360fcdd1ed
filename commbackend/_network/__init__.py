"""Finds addresses at which the hosts reach each other, and notices a host that has vanished."""
