"""`Executor(pool=DaskPool(client))` runs the items on a Dask cluster."""

from flexiq_mp.errors import FlexiqError

__all__ = ["DaskPool"]


class DaskMissingError(FlexiqError, ImportError):
    """The `dask` extra is not installed."""


try:
    from flexiq_mp.pool.dask.pool import DaskPool
except ModuleNotFoundError as error:
    raise DaskMissingError(f'Dask is needed: pip install "flexiq-mp[dask]" ({error})') from error
