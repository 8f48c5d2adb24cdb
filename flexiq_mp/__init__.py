"""Run CPU-heavy Python in parallel at pool speed, and resume after anything."""

from flexiq_mp._model.html import register_renderer as _register_renderer
from flexiq_mp._model.version import __version__ as __version__

TYPE_CHECKING = False  # Not typing's: workers import this module, and should import little.
if TYPE_CHECKING:
    from flexiq_mp._api.client import Client as Client
    from flexiq_mp._api.executor import Executor as Executor
    from flexiq_mp._api.frames import apply as apply
    from flexiq_mp._api.functions import last_run as last_run
    from flexiq_mp._api.maps import imap as imap
    from flexiq_mp._api.maps import map as map
    from flexiq_mp._api.maps import starmap as starmap
    from flexiq_mp._api.reduce import reduce as reduce
    from flexiq_mp._api.rows import imap_csv as imap_csv
    from flexiq_mp._api.rows import map_csv as map_csv
    from flexiq_mp._api.rows import map_rows as map_rows
    from flexiq_mp._api.rows import rows as rows
    from flexiq_mp._api.run import Run as Run
    from flexiq_mp._formats.rows.folders import OutputPaths as OutputPaths
    from flexiq_mp._formats.rows.folders import plan_outputs as plan_outputs
    from flexiq_mp._formats.rows.report import CsvReport as CsvReport
    from flexiq_mp._formats.rows.report import RowsReport as RowsReport
    from flexiq_mp._model.error_reports import ErrorReport as ErrorReport
    from flexiq_mp._model.options import Throttle as Throttle
    from flexiq_mp._model.references import result_of as result_of
    from flexiq_mp._model.states import NodeState as NodeState
    from flexiq_mp._model.states import RunState as RunState
    from flexiq_mp._model.status import Failure as Failure
    from flexiq_mp._model.status import NodeStatus as NodeStatus
    from flexiq_mp._model.status import ParentStats as ParentStats
    from flexiq_mp._model.status import RunStatus as RunStatus
    from flexiq_mp._model.status import Stats as Stats
    from flexiq_mp._model.workflow import Workflow as Workflow
    from flexiq_mp._worker.file_events import depends_on as depends_on
    from flexiq_mp._worker.item_rng import rng as rng
    from flexiq_mp.errors import *  # noqa: F403

_NAMES_BY_MODULE = {
    "_api.executor": "Executor",
    "_api.client": "Client",
    "_api.functions": "last_run",
    "_api.rows": "imap_csv map_csv map_rows rows",
    "_api.maps": "imap map starmap",
    "_api.reduce": "reduce",
    "_api.frames": "apply",
    "_api.run": "Run",
    "errors": "CsvError ExecutorClosedError FlexiqError MissingExtraError NotRunError OptionError"
    " PoolError RequestRejectedError RowsError RunBusyError RunMismatchError SerializationError"
    " StoreError TaskTimeoutError UnknownRunError WorkerCrashedError WorkerStartError"
    " WorkflowError",
    "_formats.rows.folders": "OutputPaths plan_outputs",
    "_model.error_reports": "ErrorReport",
    "_model.options": "Throttle",
    "_model.references": "result_of",
    "_model.states": "NodeState RunState",
    "_model.status": "Failure NodeStatus ParentStats RunStatus Stats",
    "_formats.rows.report": "CsvReport RowsReport",
    "_model.workflow": "Workflow",
    "_worker.file_events": "depends_on",
    "_worker.item_rng": "rng",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "__pandas_udf__":  # It makes this module an `engine=` for pandas.
            return __import__(f"{__name__}._api.frames", fromlist=["*"]).PandasEngine
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = __import__(f"{__name__}.{_HOMES[name]}", fromlist=[name])
        globals()[name] = value = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return __all__


def _render_html(value: object) -> str:
    from flexiq_mp._display.html.views import html_of  # Only a notebook pays for this import.

    return html_of(value)


_register_renderer(_render_html)
