"""Backends over torch's process groups."""
