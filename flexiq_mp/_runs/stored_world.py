"""Makes this process stand in for a stored run's worker, for `flexiq-mp resume --workers 0`."""

from flexiq_mp._ipc.messages import Limits
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._pool.local import thread_share
from flexiq_mp._runs.environment import current_environment
from flexiq_mp._runs.replace import with_edits
from flexiq_mp._store import queries
from flexiq_mp._store.database import Store
from flexiq_mp._worker.environment import WorkerEnvironment
from flexiq_mp._world import parts


def install_world(store: Store, key: int, serializer: Serializer) -> None:
    """Take on the run's directory, modules, variables and settings, for good."""
    record = store.read(queries.load_summary, key)
    # A resume either adopts the modules' edits or is refused, so the edited world is the one.
    definitions = with_edits(record, store.read(queries.code, key, "definition"))
    world = parts.merge(parts.parts_in(definitions).values())
    environment = WorkerEnvironment(Limits(thread_share(1)))
    environment.enter(current_environment(record.settings, is_own_call=False), world)
    environment.install(serializer)
    environment.check_variables()
