"""The same as `recframe train`. Try `python train.py --help`."""

from recframe.cli import run

if __name__ == "__main__":
    run("train")
