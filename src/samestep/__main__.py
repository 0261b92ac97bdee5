"""`python -m samestep` is the `samestep` command."""

from samestep.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
