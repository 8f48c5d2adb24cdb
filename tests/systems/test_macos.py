"""The path that macOS takes, which Linux takes too with `FLEXIQ_MP_NO_LINUX_CALLS`."""

import errno
import itertools
import os
import socket
from pathlib import Path

import psutil
import pytest
from support import notes, posix_only, run_script, start_script, wait_until

from flexiq_mp import _platform
from flexiq_mp._ipc.connection import Connection
from flexiq_mp._platform import channel
from flexiq_mp._platform.blobs import Blob

pytestmark = posix_only("Windows has a path of its own")
AS_MACOS = {"FLEXIQ_MP_NO_LINUX_CALLS": "1"}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_that_holds_the_gil_and_its_children_end_with_a_killed_caller():
    script = """
        import ctypes, os
        import flexiq_mp as fq
        from support import note, start_sleeper

        def task(_):
            children = start_sleeper(), start_sleeper(process_group=0)
            note("pids", " ".join(map(str, [os.getpid(), *(each.pid for each in children)])))
            ctypes.PyDLL(None).sleep(600)

        fq.map(task, [0], workers=1)
    """
    with start_script(script, env=AS_MACOS) as caller:
        try:
            pids = [*map(int, wait_until(lambda: notes("pids"))[0].split())]
        finally:
            caller.kill()
    wait_until(lambda: all(map(is_gone, pids)))


def test_large_values_outputs_and_timeouts_need_no_linux_call():
    Path("in.csv").write_bytes(b"a\n1\n")
    script = """
        import os, time
        import flexiq_mp as fq

        os.umask(0o022)
        data = os.urandom(6_000_000)
        assert fq.map(bytes, [data, data[:150_000]], run_id="job") == [data, data[:150_000]]
        late, done = fq.map(time.sleep, [60, 0], task_timeout=0.5, on_error="collect")
        assert isinstance(late.exception, fq.TaskTimeoutError) and done is None
        fq.map_csv(dict, "in.csv", "out.csv")
    """
    run_script(script, env=AS_MACOS)
    assert (Path("out.csv").read_bytes(), os.stat("out.csv").st_mode & 0o777) == (b"a\n1\n", 0o644)
    assert sorted(os.listdir()) == [".flexiq_mp", "in.csv", "out.csv", "script.py"]


class MacosSocket(socket.socket):
    """Refuses what macOS refuses: a huge write, and at first a descriptor."""

    refusals = 3

    def sendmsg(self, chunks, rights, flags):
        if sum(map(len, chunks)) >= 2**31:
            raise OSError(errno.EINVAL, "too large")
        if rights and self.refusals:
            self.refusals -= 1
            raise OSError(errno.EMSGSIZE, "no room for the descriptor")
        return super().sendmsg(chunks, rights, flags)


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(channel, "USES_LINUX_CALLS", False)
    ours, (descriptor,) = channel.open_channel()
    theirs = channel.Channel(descriptor)
    for end in (ours, theirs):
        end._socket = MacosSocket(fileno=end._socket.detach())
    yield ours, theirs
    ours.close()
    theirs.close()


def test_a_descriptor_that_meets_a_full_socket_is_sent_later(ends):
    for sender, receiver in (map(Connection, ends), map(Connection, reversed(ends))):
        sender.send(Blob.write([b"content"]))
        wait_until(sender.flush)
        (blob,) = wait_until(receiver.receive)
        assert blob.map() == b"content"


@pytest.mark.parametrize("number", [errno.ENOTCONN, errno.EPROTOTYPE])
@pytest.mark.parametrize("has_file", [False, True])
def test_a_peer_that_is_closing_counts_as_gone(ends, monkeypatch, number, has_file):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(MacosSocket, "sendmsg", refuse)
    with pytest.raises(BrokenPipeError):
        Connection(ends[0]).send(Blob.write([b"content"]) if has_file else "message")


def test_two_gibibytes_are_written_in_pieces(ends, monkeypatch):
    def pwrite(_, data, offset):
        assert len(data) < 2**31 and offset == 5 + sum(sizes)
        sizes.append(len(data))
        return len(data)

    huge, sizes = bytes(2**31), []  # Untouched pages take no memory.
    ends[0]._socket.setblocking(False)
    assert ends[0].send([b"header", huge]) > len(b"header")
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        assert _platform.write_at(-1, huge, 5) == 5 + len(huge)


@pytest.mark.parametrize("is_linux", [False, True])
@pytest.mark.parametrize("most", [7, 16, 20, 32, 1_000])  # A header has 16 bytes.
def test_each_descriptor_is_sent_once_however_writes_are_cut(ends, monkeypatch, is_linux, most):
    def write_some(end, chunks, rights, flags):
        if next(is_full):
            raise BlockingIOError
        descriptors.extend(rights)
        return socket.socket.sendmsg(end, [b"".join(chunks)[:most]], rights, flags)

    is_full, descriptors, received = itertools.cycle([True, False]), [], []
    monkeypatch.setattr(channel, "USES_LINUX_CALLS", is_linux)
    monkeypatch.setattr(MacosSocket, "sendmsg", write_some)
    sender, receiver = map(Connection, ends)
    messages = [[b"one", b"two"], [], [b"three"]]
    for contents in messages:
        sender.send(("x" * 100, [Blob.write([each]) for each in contents]))
    while not sender.flush():
        pass
    while len(received) < len(messages):
        received += receiver.receive()
    assert [[blob.map() for blob in blobs] for _, blobs in received] == messages
    assert {text for text, _ in received} == {"x" * 100} and len(descriptors) == 3
