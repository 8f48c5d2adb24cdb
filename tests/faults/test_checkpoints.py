import os
import sys

import pytest

import flexiq_mp as fq
from flexiq_mp._store.blob_store import FileBlobStore


@pytest.fixture(autouse=True)
def _all_bytes_go_through_the_wal(monkeypatch):
    monkeypatch.setattr(FileBlobStore, "worth_packing", sys.maxsize)


def test_the_wal_stays_bounded_under_a_busy_writer(without_links):
    results = fq.imap(bytes, [100_000] * 3000, store="job.db")
    largest = max(os.path.getsize("job.db-wal") for _ in results)
    assert largest < 150 << 20
    assert os.path.getsize("job.db") > 300_000_000 and not os.path.exists("job.db-wal")


def test_nobody_checkpoints_without_the_lock():
    with fq.Executor("job.db", workers=1) as executor:
        assert executor._manager_for(None).store.owners.claim(0, "another process")
        before = os.path.getsize("job.db")
        assert len(fq.map(bytes, [100_000] * 100, executor=executor)) == 100
        assert os.path.getsize("job.db") == before
