"""Keeps workers' global generators apart after a module or an initializer has seeded them all."""

from __future__ import annotations

import os
import sys

from flexiq_mp._pickling import random_states
from flexiq_mp._pickling.origins import user_file

_known_modules = set(sys.modules)
_has_initialized = False


def note_initializer() -> None:
    global _has_initialized
    _has_initialized = True


def take_is_needed() -> bool:
    """Tell whether an initializer ran or a user's module was imported since the last call."""
    global _has_initialized
    has_initialized, _has_initialized = _has_initialized, False
    if len(sys.modules) == len(_known_modules):
        return has_initialized
    new = sys.modules.keys() - _known_modules
    _known_modules.clear()
    _known_modules.update(sys.modules)
    return has_initialized or any(user_file(sys.modules.get(name)) for name in new)


def separate(salt: object = None) -> None:
    """Reseed each global generator from its own state and the salt, or without one, at random."""
    salt = os.urandom(16) if salt is None else salt
    for generator in random_states.global_generators():
        random_states.reseed(generator, random_states.mix(random_states.draw(generator), salt))
