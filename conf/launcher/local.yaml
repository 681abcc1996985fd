# The jobs of a sweep side by side on this machine: see LauncherConfig.
