"""Reading and writing CSV. The engine knows nothing of it."""
