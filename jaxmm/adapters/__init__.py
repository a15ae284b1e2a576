"""A PEFT folder becomes one canonical form, which is laid out in per-projection banks."""
