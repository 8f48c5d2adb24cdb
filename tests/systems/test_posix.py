"""What only Linux and macOS do: SIGPIPE, and shares that lack some calls."""

import errno
import os
import stat
from pathlib import Path

import pytest
from faults import kit
from support import posix_only, run_script

import flexiq_mp as fq
from flexiq_mp import _platform

pytestmark = posix_only("Windows has neither SIGPIPE, modes nor syncs of folders")


def test_a_write_to_a_dead_worker_does_not_kill_a_script_that_restored_sigpipe():
    out, _ = run_script("""
        import os, signal, socket
        import flexiq_mp as fq
        from flexiq_mp._platform import channel

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        socket.setdefaulttimeout(0.01)
        (end, (theirs,)), (pipe, other) = channel.open_channel(), channel.open_pipe(we_read=False)
        assert os.get_blocking(other)
        os.close(theirs), os.close(other)
        for write, *arguments in (end.send, [b"!"]), (end.send_file, [b"!"], 1), (pipe.write, b"!"):
            try:
                write(*arguments)
            except BrokenPipeError:
                print("refused")
        print(*fq.map(abs, [-1], workers=1))
    """)
    assert out.split() == ["refused", "refused", "refused", "1"]


def refusal(number):
    return OSError(number, os.strerror(number))


@pytest.fixture
def share(monkeypatch):
    """Act as a virtual machine's shared folder, which cannot sync a folder or set a mode."""

    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise refusal(errno.EINVAL)
        real(descriptor)

    def chmod(*_):
        raise refusal(errno.EPERM)

    monkeypatch.setattr(_platform, "is_on_network", lambda path: True)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "chmod", chmod)
    monkeypatch.setattr(os, "fchmod", chmod)


def test_a_store_on_a_share_keeps_and_drops_large_results(share):
    for size in (1 << 20, 2 << 20):
        results = fq.map(bytes, [size], store="job.db", run_id="job", on_change="restart")
        assert results == [bytes(size)]
    assert len([*Path().glob("job.db-blobs/*/*")]) == 1 and not kit.stray_blobs("job.db")


def test_an_output_on_a_share_is_replaced(share):
    Path("in.csv").write_bytes(b"a\n1\n")
    Path("out.csv").write_bytes(b"old")
    fq.map_csv(dict, "in.csv", "out.csv", workers=0)
    assert Path("out.csv").read_bytes() == b"a\n1\n"


def test_someone_elses_empty_file_on_a_local_disk_is_no_store(share, monkeypatch):
    monkeypatch.setattr(_platform, "is_on_network", lambda path: False)
    with pytest.raises(fq.StoreError, match="not permitted"):
        fq.map(abs, [1], store="job.db", workers=0)
