"""`Backend`: a group of ranks, and its public operations."""
