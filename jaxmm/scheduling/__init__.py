"""What runs in each step, and where it lives. Plain Python and NumPy: no JAX."""
