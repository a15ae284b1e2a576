"""The checks behind scripts/gpu_check.py. The kernel tests share their operands and references."""
