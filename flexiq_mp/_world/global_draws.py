"""Tells whether tasks draw from a global random generator that the script has seeded.

Only code shows that: the standard library's generator keeps no record of having been seeded.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Collection
from typing import Any

from flexiq_mp._pickling.origins import attributes
from flexiq_mp._pickling.random_states import global_generators
from flexiq_mp._world import sources

_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal"}
_TORCH_DRAWS |= {"bernoulli", "multinomial"}
_SEEDS = frozenset({"seed", "manual_seed", "seed_everything", "set_seed"})
_SEEDING = r"^[^#\n]*(\brandom\.seed|(?<![\w.])seed|\b(manual_seed|seed_everything|set_seed))\([^)]"


def miss_a_seed(functions: Collection[Any]) -> bool:
    """Whether tasks that use these functions of libraries draw, and only their caller seeds."""
    if not any(map(_draws, functions)):
        return False
    return _SEEDS.isdisjoint(getattr(each, "__name__", "") for each in functions) and any(
        re.search(_SEEDING, text, re.MULTILINE) for text in sources.of_callers()
    )


def _draws(function: Any) -> bool:
    if (name := getattr(function, "__name__", "")) in _TORCH_DRAWS and (
        attributes(sys.modules.get("torch")).get(name) is function
    ):
        return True
    owner = getattr(function, "__self__", None)
    return owner is not None and any(owner is each for each in global_generators())
