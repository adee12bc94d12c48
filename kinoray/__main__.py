"""Runs the command line as `python -m kinoray`."""

from kinoray.cli.main import main

if __name__ == "__main__":
    main()
