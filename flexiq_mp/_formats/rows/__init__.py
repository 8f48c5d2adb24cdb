"""This package makes a file job of any reader and any writer, and holds `Rows`."""
