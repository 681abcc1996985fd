from recframe.cli import run

run()
