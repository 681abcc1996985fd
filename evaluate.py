"""The same as `recframe evaluate`. Try `python evaluate.py --help`."""

from recframe.cli import run

if __name__ == "__main__":
    run("evaluate")
