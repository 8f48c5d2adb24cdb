"""Reads, sets and copies the state of each family of random generators."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from flexiq_mp._pickling.reconstructors import Reduction, rebuild, reconstructor

_PYTHON, _TORCH = "random.Random", "torch._C.Generator"
_NUMPY, _LEGACY = "numpy.random._generator.Generator", "numpy.random.mtrand.RandomState"
_BITS = "numpy.random.bit_generator.BitGenerator"
_SEED_BYTES = 16


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


@functools.lru_cache(256)
def _family_of(kind: type) -> type | None:
    for base in kind.__mro__:
        if _name(base) == "random.SystemRandom":  # It has no state, and never repeats.
            break
        if _name(base) in (_PYTHON, _TORCH, _NUMPY, _LEGACY, _BITS):
            return base
    return None


def family_of(kind: type) -> Any:
    """Return the generator class that `kind` is or derives from, or None."""
    try:
        return _family_of(kind)
    except TypeError:  # Its metaclass has left it without a hash.
        return _family_of.__wrapped__(kind)


def global_generators() -> Iterator[Any]:
    """Yield the generators behind `random.random` and its like, of the loaded libraries."""
    for module, name in (
        ("random", "_inst"),
        ("numpy.random.mtrand", "_rand"),
        ("torch", "default_generator"),
    ):
        if (generator := getattr(sys.modules.get(module), name, None)) is not None:
            yield generator


def mix(*parts: object) -> bytes:
    """Hash all the parts into one seed."""
    from hashlib import blake2b

    return blake2b(repr(parts).encode(), digest_size=_SEED_BYTES).digest()


def draw(generator: Any) -> bytes:
    """Draw a seed from the generator, which advances it."""
    family = family_of(type(generator))
    if _name(family) == _PYTHON:  # A subclass need only define `random`.
        return mix(generator.random(), generator.random())
    if _name(family) == _TORCH:
        numbers = sys.modules["torch"].empty(2, dtype=int, device=generator.device)
        return mix(numbers.random_(generator=generator).tolist())
    return mix(_bits_of(generator).random_raw(4).tolist())


def peek(generator: Any) -> bytes:
    """Return the seed that `draw` would give, without advancing the generator."""
    state = get_state(generator)
    try:
        return draw(generator)
    finally:
        set_state(generator, state)


def reseed(generator: Any, seed: bytes) -> None:
    """Start a new stream in place, so that every reference and bound method follows."""
    family, number = _name(family_of(type(generator))), int.from_bytes(seed)
    if family == _PYTHON:
        generator.seed(number)
    elif family == _TORCH:
        generator.manual_seed(number >> 64)
    else:
        bits = _bits_of(generator)
        if family == _LEGACY and type(bits).__name__ == "MT19937":
            # Ten times as quick as what follows.
            family_of(type(generator)).seed(generator, memoryview(seed).cast("I").tolist())
            return
        # Unlike setting `state`, this also renews what `spawn` derives its children from.
        native: Any = next(base for base in type(bits).__mro__ if "state" in vars(base))
        native.__init__(bits, number)
        if family == _LEGACY:  # It may have a normal deviate left over.
            generator.set_state(bits.state)


def get_state(generator: Any) -> Any:
    family = _name(family_of(type(generator)))
    if family == _PYTHON:
        return generator.getstate()
    if family == _TORCH:
        return generator.get_state()
    return (generator if family == _LEGACY else _bits_of(generator)).__getstate__()


def set_state(generator: Any, state: Any) -> None:
    family = _name(family_of(type(generator)))
    if family == _PYTHON:
        generator.setstate(state)
    elif family == _TORCH:
        generator.set_state(state)
    else:
        (generator if family == _LEGACY else _bits_of(generator)).__setstate__(state)


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


class Frozen:
    """Unpickles as a generator as it is now. For a subclass, `finish` must follow, with `rest`.

    The second step lets a subclass's attributes refer back to the generator.
    """

    def __init__(self, generator: Any) -> None:
        import copy

        kind = type(generator)
        self.rest: tuple[dict[str, Any], object] | None = None
        if needs_own_reduction(kind):
            is_numpy = _name(family_of(kind)) != _PYTHON
            bits = copy.deepcopy(_bits_of(generator)) if is_numpy else None
            self._reduction: Reduction = rebuild, ("generator subclass", kind, bits)
            self.rest = dict(getattr(generator, "__dict__", ())), get_state(generator)
        else:
            self._reduction = copy.deepcopy(generator).__reduce_ex__(5)

    def __reduce__(self) -> Reduction:
        return self._reduction


def finish(generator: Any, rest: tuple[dict[str, Any], object]) -> None:
    """Give an unpickled subclass's generator its attributes and state."""
    attributes, state = rest
    if attributes:
        vars(generator).update(attributes)
    set_state(generator, state)


def needs_own_reduction(kind: Any) -> bool:
    """Whether `kind` is a subclass that its family would pickle without its class or attributes."""
    family = family_of(kind)
    hooks = {"__reduce__", "__reduce_ex__", "__getstate__"}
    return (
        kind is not family
        and _name(family) in (_PYTHON, _NUMPY, _LEGACY)
        and all(hooks.isdisjoint(vars(base)) for base in kind.__mro__[: kind.__mro__.index(family)])
    )


@reconstructor("generator subclass")
def _make_subclass(registry: object, kind: Any, bits: object) -> Any:
    family = family_of(kind)
    generator = family.__new__(kind)
    if bits is not None:
        family.__init__(generator, bits)
    return generator
