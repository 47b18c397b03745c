"""In a checkout, `python -m bench` is short for `python -m fusedtp bench`."""

import argparse

from .driver import set_up

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench")
    set_up(parser)
    options = parser.parse_args()
    options.command(options)
