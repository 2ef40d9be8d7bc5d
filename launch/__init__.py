"""One module for each command: run `python -m launch.NAME --help`."""
