"""The bridge: torch.distributed's process groups, served by our backends."""
