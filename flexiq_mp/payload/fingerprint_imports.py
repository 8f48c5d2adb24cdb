"""Where `pool.dask.modules` imports `is_library` from."""

from flexiq_mp.payload.fingerprint.imports import is_library

__all__ = ["is_library"]
