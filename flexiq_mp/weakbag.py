"""A weak set that one thread can list while another adds to it, which `WeakSet` does not allow."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakBag(Generic[T]):
    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def members(self) -> list[T]:
        found = [reference() for reference in self._members.valuerefs()]
        return [member for member in found if member is not None]

    def take_all(self) -> list[T]:
        members = self.members()
        for member in members:
            self._members.pop(id(member), None)
        return members
