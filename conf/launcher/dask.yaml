# The jobs of a sweep on the Dask cluster at launcher.scheduler: see LauncherConfig.
