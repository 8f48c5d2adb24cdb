"""Run CPU-heavy Python in parallel at pool speed, and resume after anything."""
