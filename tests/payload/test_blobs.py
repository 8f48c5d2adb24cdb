import errno
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import IS_WINDOWS, count_open_files, not_under_wine, posix_only

from flexiq_mp._platform import blobs
from flexiq_mp._platform.blobs import Blob

DATA = bytes(range(256)) * 1024


@pytest.mark.parametrize("data", [b"", b"small", DATA], ids=len)
def test_a_view_is_private_and_outlives_its_blob(data):
    blob = Blob.write([data[:3], memoryview(data)[3:]])
    first, second = blob.map(), blob.map()
    first[:] = bytes(len(data))
    assert blob.map() == data
    del blob
    assert second == data


@not_under_wine("Wine does not count handles")
@pytest.mark.parametrize("data", [b"", b"small", DATA], ids=len)
def test_a_view_holds_no_descriptor(data):
    before = count_open_files()
    view = Blob.write([data]).map()
    assert count_open_files() <= before and view == data


def test_adopt_takes_a_descriptor_at_any_offset():
    fd = Blob.write([DATA]).open()
    blob = Blob.adopt(fd, 5001, len(DATA) - 6000)
    assert blob.map() == DATA[5001:-999]
    assert pickle.loads(pickle.dumps(blob)).map() == DATA[5001:-999]
    del blob
    with pytest.raises(OSError) as closed:
        os.fstat(fd)
    assert closed.value.errno == errno.EBADF


def test_a_saved_blob_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "blob"
    Blob.write([DATA]).save(path)
    with pytest.raises(FileExistsError):
        Blob.write([b"other"]).save(path)
    assert Blob.at(path).map() == DATA
    if not IS_WINDOWS:  # There, files inherit their folder's access list.
        assert path.stat().st_mode & 0o777 == 0o600


def test_a_truncated_file_is_an_error(tmp_path):
    path = tmp_path / "blob"
    path.write_bytes(DATA)
    blob = Blob.at(path)
    os.truncate(path, 10)
    with pytest.raises(OSError, match="cut short"):
        blob.map()


def test_past_the_budget_of_mappings_views_are_copies(monkeypatch):
    monkeypatch.setattr(blobs, "_MAX_MAPPINGS", len(blobs._mappings) + 3)
    blob = Blob.write([DATA])
    views = [blob.map() for _ in range(10)]
    assert [type(view.obj) is bytearray for view in views] == [False] * 3 + [True] * 7
    assert all(view == DATA for view in views)
    views.clear()
    assert type(blob.map().obj) is not bytearray


def test_threads_share_the_overflow_file(monkeypatch):
    monkeypatch.setattr(blobs, "_spare_descriptors", lambda: -1)
    with ThreadPoolExecutor(4) as threads:
        written = list(threads.map(lambda n: Blob.write([b"%d" % n]), range(400)))
    assert [int(blob.map()) for blob in written] == list(range(400))


@posix_only("Windows has no fork")
def test_thousands_of_blobs_and_a_fork_under_a_low_limit():
    script = """if True:
        import os, resource
        from flexiq_mp._platform.blobs import Blob
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        live = [Blob.write([b"%d" % n]) for n in range(1500)]
        live += [Blob.adopt(blob.open(), blob.offset, blob.size) for blob in live]
        wait, go = os.pipe()
        if not os.fork():
            os.read(wait, 1)
            Blob.write([b"child"])
            os._exit(0)
        last = Blob.write([b"parent"])
        os.write(go, b"!")
        os.wait()
        assert last.map() == b"parent"
        assert [int(blob.map()) for blob in live] == [*range(1500)] * 2
    """
    subprocess.run([sys.executable, "-c", script], check=True)
