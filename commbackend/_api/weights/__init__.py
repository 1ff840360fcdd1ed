"""Sends a state dict into other ranks' own tensors, and after the first time only what changed."""
