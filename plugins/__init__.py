"""The built-in plugins: models here, and each other kind in its own subpackage."""
