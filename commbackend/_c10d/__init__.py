"""The torch.distributed backend "commbackend"."""
