"""Run CPU-heavy Python in parallel at pool speed, and resume after anything."""

TYPE_CHECKING = False  # Not typing's: workers import this module, and should import little.
if TYPE_CHECKING:
    from flexiq_mp.api.csv_calls import imap_csv as imap_csv
    from flexiq_mp.api.csv_calls import map_csv as map_csv
    from flexiq_mp.api.executor import Executor as Executor
    from flexiq_mp.api.front import Client as Client
    from flexiq_mp.api.mapping import imap as imap
    from flexiq_mp.api.mapping import last_run as last_run
    from flexiq_mp.api.mapping import map as map
    from flexiq_mp.api.mapping import starmap as starmap
    from flexiq_mp.api.run import Run as Run
    from flexiq_mp.errors import *  # noqa: F403
    from flexiq_mp.options import Throttle as Throttle
    from flexiq_mp.references import result_of as result_of
    from flexiq_mp.status import Failure as Failure
    from flexiq_mp.status import NodeState as NodeState
    from flexiq_mp.status import NodeStatus as NodeStatus
    from flexiq_mp.status import ParentStats as ParentStats
    from flexiq_mp.status import RunState as RunState
    from flexiq_mp.status import RunStatus as RunStatus
    from flexiq_mp.status import Stats as Stats
    from flexiq_mp.tabular.writing import CsvReport as CsvReport
    from flexiq_mp.workflow import Workflow as Workflow

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "api.csv_calls": "imap_csv map_csv",
    "api.executor": "Executor",
    "api.front": "Client",
    "api.mapping": "imap last_run map starmap",
    "api.run": "Run",
    "errors": "CsvError ExecutorClosedError FlexiqError MissingExtraError NotRunError OptionError"
    " PoolError RequestRejectedError RunBusyError RunMismatchError SerializationError StoreError"
    " TaskTimeoutError UnknownRunError WorkerCrashedError WorkerStartError WorkflowError",
    "options": "Throttle",
    "references": "result_of",
    "status": "Failure NodeState NodeStatus ParentStats RunState RunStatus Stats",
    "tabular.writing": "CsvReport",
    "workflow": "Workflow",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = __import__(f"{__name__}.{_HOMES[name]}", fromlist=[name])
        globals()[name] = value = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return __all__
