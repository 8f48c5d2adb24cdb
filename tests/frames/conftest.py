import pytest

from flexiq_mp._formats.frames import source


@pytest.fixture
def small_blocks(monkeypatch):
    """Cut even a small frame into several blocks."""
    monkeypatch.setattr(source, "_FIRST_BLOCK_ITEMS", 2)
    monkeypatch.setattr(source, "_MAX_BLOCK_ITEMS", 7)
