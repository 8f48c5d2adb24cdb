import contextlib
import logging

import distributed
import pytest
from support import FOR_WORKERS, MAX_WAIT_SECONDS, start_python, wait_until

import flexiq_mp as fq
from flexiq_mp.dask import DaskPool

HOST = "127.0.0.1"


@contextlib.contextmanager
def _client_of_new_cluster(workers, **options):
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=HOST,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{HOST}:0"},
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    """Two workers of one thread each, which tests must leave alive."""
    with _client_of_new_cluster(2) as client:
        yield client


@pytest.fixture(params=["local", "dask"])
def new_executor(request, client):
    """Makes executors with two slots."""

    def new_executor(store=None, **options):
        if request.param == "local":
            return fq.Executor(store, workers=2, **options)
        executor = fq.Executor(store, pool=DaskPool(client), **options)
        wait_until(lambda: executor.stats().workers == 2)
        return executor

    return new_executor


class Workers:
    """Dask workers inside the test's process, which start much sooner than those of a `Farm`."""

    def __init__(self, client):
        self.client = client
        self.scheduler = client.cluster.scheduler
        self.all = []

    def add(self, threads=1, **options):
        async def start():
            options.update(host=HOST, dashboard=False, dashboard_address=f"{HOST}:0")
            return await distributed.Worker(self.scheduler.address, nthreads=threads, **options)

        self.all.append(self.client.sync(start))
        return self.all[-1]

    def held(self):
        """The address of each slot's task that is running."""
        return [
            worker.address
            for worker in self.all
            for task in list(worker.state.executing)
            if "-flexiq-" in task.key[0]
        ]

    def new_pool(self, **options):
        return DaskPool(self.client, **options)


@pytest.fixture(scope="module")
def _client_without_workers():
    with _client_of_new_cluster(0, processes=False, protocol="tcp") as client:
        yield client


@pytest.fixture
def workers(_client_without_workers):
    """Starts with none."""
    yield (workers := Workers(_client_without_workers))
    for worker in workers.all:
        workers.client.sync(worker.close)
    wait_until(lambda: not workers.scheduler.workers and not workers.scheduler.tasks)


class Farm:
    """A cluster whose workers share no directory, path or temporary folder with the test."""

    def __init__(self, client, folder):
        self.client = client
        self.processes = []
        self._folder = folder

    def add(self, threads=1):
        home = self._folder / f"machine-{len(self.processes)}"
        home.mkdir(parents=True)
        command = ["-m", "distributed.cli.dask_worker"]
        command += [self.client.scheduler.address, "--host", HOST, "--nthreads", str(threads)]
        command += ["--no-nanny", "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
        environment = {"TMPDIR": str(home), "PYTHONPATH": FOR_WORKERS}
        self.processes.append(
            start_python(*command, cwd=home, env=environment, stdout=None, stderr=None)
        )
        return self.processes[-1]

    def new_pool(self):
        return DaskPool(self.client)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def _farm(folder):
    with _client_of_new_cluster(0) as client, contextlib.closing(Farm(client, folder)) as farm:
        yield farm


@pytest.fixture
def farm(tmp_path_factory):
    """Starts with no workers."""
    with _farm(tmp_path_factory.mktemp("farm")) as farm:
        yield farm


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """The client of one such worker with two threads, which tests must leave alive."""
    with _farm(tmp_path_factory.mktemp("farm")) as farm:
        farm.add(threads=2)
        farm.client.wait_for_workers(1, timeout=MAX_WAIT_SECONDS)
        yield farm.client
