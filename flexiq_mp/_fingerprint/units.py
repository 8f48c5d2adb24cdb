"""Describes a Pint registry, whose caches grow with use and have an order that varies by process.

Pint does not clear them when a unit is redefined. So an entry is left out only if today's
definitions give it again.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flexiq_mp._fingerprint.graph import Shape

_CACHES = {"_base_units_cache", "_cache", "_caches", "_context_units"}


def registry_content(registry: Any) -> list[Any]:
    """List a registry's options, its definitions, and the cached values that contradict those."""
    state = {name: value for name, value in vars(registry).items() if name not in _CACHES}
    # Units such as "kilometer" are added on first use, and not to the index by lower case.
    defined = set().union(*registry._units_casei.values())
    layers = [{n: each[n] for n in sorted(defined & each.keys())} for each in registry._units.maps]

    base = registry._caches[()]  # the cache for when no context redefines a unit
    blank = object.__new__(type(registry))
    units = type(registry._units)({}, *layers)
    vars(blank).update(state, _units=units, _cache=type(base)(), _base_units_cache={})
    outdated = [
        _outdated(registry._units, lambda name: units[blank.get_name(name)]),
        _outdated(registry._base_units_cache, blank._get_base_units),
    ]
    for cache in [base] if registry._cache is base else [base, registry._cache]:
        outdated += [
            _outdated(cache.root_units, lambda key: blank._get_root_units(key, False)),
            _outdated(cache.dimensionality, blank._get_dimensionality),
            _outdated(cache.parse_unit, blank._parse_units_as_container),
            _outdated(cache.conversion_factor, lambda pair: blank._get_conversion_factor(*pair)),
        ]
    compatible = set(map(frozenset, base.dimensional_equivalents.values()))
    entries = [Shape("outdated", list(each), ordered=False) for each in outdated]
    return [type(registry), state | {"_units": layers}, compatible, *entries]


def _outdated(cache: Mapping[Any, Any], compute: Callable[[Any], Any]) -> Iterator[object]:
    return (entry for entry in list(cache.items()) if compute(entry[0]) != entry[1])
