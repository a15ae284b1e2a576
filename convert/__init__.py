"""The `jaxmm-convert` command. Nothing imports this package: many users have a convert.py of their own."""
