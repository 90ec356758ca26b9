"""Local and remote files, which are published whole or not at all."""
