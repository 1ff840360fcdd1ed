"""From a config string and a launcher to a connected group."""
