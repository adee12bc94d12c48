"""The command line: argument parsing and printing, with one module per group of commands."""
