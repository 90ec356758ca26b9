"""The parts of scripts/check-hadoop."""
