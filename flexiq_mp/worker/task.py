"""A node's function, loaded in a worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from flexiq_mp.channel.messages import Order, TaskSpec
from flexiq_mp.parcels import Block
from flexiq_mp.payload.scope import Scope

_STEP_KINDS = ("step", "fan_in")


class LoadedTask:
    """`function` is the caller's own, where tasks run on the caller's thread."""

    def __init__(self, spec: TaskSpec, scope: Scope, function: Any = None) -> None:
        self.spec = spec
        self.scope = scope
        self.is_step = spec.kind in _STEP_KINDS
        self.parts: Sequence[Block] | str | None = None
        self.call: Callable[[Any], Any] = self._call_step
        if not self.is_step:
            fn = function if function is not None else scope.load(spec.function)
            if spec.kind == "calls":
                from flexiq_mp.worker.calls import Calls

                fn = Calls(scope).call
            fn = spec.wrapper(fn) if spec.wrapper else fn
            self.call = (lambda item: fn(*item)) if spec.kind == "starmap" else fn
        # Results of this type need no snapshot. Only a wrapper of ours can promise that.
        self.safe_type: type = getattr(self.call, "gives", int) if spec.wrapper else int
        self.seed: Callable[[int], None] | None = None
        self.own_randomness: AbstractContextManager[None] = nullcontext()
        if spec.seed is not None:
            from flexiq_mp.worker.seeding import Seeder

            # A map's node is named after its function, and renaming that should change nothing.
            seeder = Seeder(spec.seed, "" if spec.kind.endswith("map") else spec.step)
            self.seed, self.own_randomness = seeder.seed, seeder
        self._block: Block | None = None
        self._decoded: tuple[Sequence[Any], dict[int, BaseException]] = (), {}
        self._unused_from = 0

    def items(
        self, order: Order, block: Block | None, start: int
    ) -> tuple[Sequence[Any], dict[int, BaseException]]:
        """The block's items from `start` on, and by index those that did not arrive."""
        if block is None:
            return [order.inputs], {}
        # An item that ran before may have been changed by that attempt.
        if block is not self._block or start < self._unused_from:
            self._decoded = (), {}
            self._block, self._decoded = block, self.scope.unpack(block)
        values, broken = self._decoded
        self._unused_from = stop = min(block.stop, order.stop)
        is_whole = stop - start == len(values)
        return values if is_whole else values[start - block.start : stop - block.start], broken

    def _call_step(self, inputs: Any) -> Any:
        from flexiq_mp.worker.steps import call_step

        value, self.parts = call_step(self.scope, self.spec, inputs)
        return value
