"""`python -m megapar`, which is also how torchrun starts the command line."""

from megapar.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
