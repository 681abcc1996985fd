"""`recframe serve`: a run's lists over HTTP. It needs the extra `serve`."""
