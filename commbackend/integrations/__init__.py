"""Plugins for frameworks that need more than a backend's name."""
