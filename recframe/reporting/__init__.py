"""Data summaries, result tables, leaderboards and plots."""
