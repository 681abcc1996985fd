"""The process's surroundings: environment variables, terminal, memory and temporary files."""
