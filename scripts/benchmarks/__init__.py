"""The parts of scripts/bench_cpu.py."""
