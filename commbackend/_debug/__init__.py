"""What checks and measures a program's calls."""
