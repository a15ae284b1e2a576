"""`python -m jaxmm` is the `jaxmm` command."""

from jaxmm.cli import main

if __name__ == "__main__":
    main()
