"""Sets up the fork server as a side effect of being imported. No other process may import it."""

import gc
import os
import signal

from recframe.runtime.deferred_imports import defer_unused_imports

signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C and the terminal belong to the sweep
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
gc.set_threshold(200_000)  # as in `cli.run`, for the slow imports that follow
defer_unused_imports()
