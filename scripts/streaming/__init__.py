"""The parts of scripts/benchmark-streaming."""
