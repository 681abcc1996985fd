"""Comparing saved runs, from the files in their directories alone."""
