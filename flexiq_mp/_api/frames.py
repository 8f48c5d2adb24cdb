"""`apply`, for the frames of pandas, polars and Arrow, and the hook for pandas' `engine=`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Unpack

from flexiq_mp._api.call import Call
from flexiq_mp._api.causes import report_failed
from flexiq_mp._api.options import CallKeywords, CallOptions, documented
from flexiq_mp._formats.frames.adapters import WithArguments
from flexiq_mp._formats.frames.forms import Form, form_of
from flexiq_mp._formats.frames.library import UnfitResultsError
from flexiq_mp._formats.frames.sink import FrameSink
from flexiq_mp._formats.frames.source import FrameSource
from flexiq_mp._model.options import check_callable
from flexiq_mp._model.payloads import DeadLetter
from flexiq_mp._model.records import PLACES
from flexiq_mp._runs.driver import MapDriver
from flexiq_mp._runs.result_buffer import Results
from flexiq_mp._store import runs
from flexiq_mp.errors import SerializationError
from flexiq_mp.stored import public

_MAX_STORED_PLACES = 1_000


@public
@documented
def apply(
    fn: Callable[..., Any],
    data: Any,
    *,
    usecols: Iterable[Hashable] | None = None,
    **options: Unpack[CallKeywords],
) -> Any:
    """Call `fn` on each row, value or group of some pandas, polars or Arrow data.

    A frame gives `fn` each row as a dict, a series gives each value, and a group-by gives each
    group's frame. Returns a series of the same library, or a frame if `fn` returns dicts or
    frames. Each option applies to the single row or group. With on_error="collect", a failed one
    gets a missing value, and `last_run().failures()` has it.

    Options:
        usecols: The names of the columns that `fn` needs. Only they are sent to the workers, and
            only a change in them runs a row again.
        {call options}
        {run options}
        {task options}

    Example:
        import pandas as pd
        import flexiq_mp as fq

        orders = pd.DataFrame({"shop": ["a", "b", "a"], "qty": [1, 2, 3], "price": [1.5, 2, 4]})
        orders["total"] = fq.apply(lambda row: row["qty"] * row["price"], orders)
        by_shop = fq.apply(lambda group: group["total"].sum(), orders.groupby("shop"))
    """
    check_callable("fn", fn)  # first, in case the arguments are swapped
    form = form_of(data, usecols, has_batches=options.get("batch_size") is not None)
    return FrameCall(fn, form, CallOptions.parse(options, form.unit, ["usecols"])).gather()


class PandasEngine:
    """What pandas calls for `engine=flexiq_mp`. pandas fixes the names of the parameters."""

    @staticmethod
    def map(data: Any, func: Any, args: Any, kwargs: Any, decorator: Any, skip_na: bool) -> Any:
        from flexiq_mp._formats.frames.pandas_engine import MapForm

        return _run_for_pandas(func, MapForm(data, skip_na), args, kwargs)

    @staticmethod
    def apply(data: Any, func: Any, args: Any, kwargs: Any, decorator: Any, axis: Any) -> Any:
        from flexiq_mp._formats.frames.pandas_engine import ApplyForm, RawForm

        pandas, numpy = sys.modules["pandas"], sys.modules["numpy"]
        is_raw = isinstance(data, numpy.ndarray)
        # pandas applies a name, a ufunc or a list of functions to whole columns.
        if not callable(func) or isinstance(func, numpy.ufunc):
            frame = pandas.DataFrame(data, dtype=data.dtype) if is_raw else data
            result = frame.apply(func, axis, raw=is_raw, args=args, **kwargs)
            return result.to_numpy() if is_raw else result
        form = (RawForm if is_raw else ApplyForm)(data, int(axis in (1, "columns")))
        return _run_for_pandas(func, form, args, kwargs)


def _run_for_pandas(func: Any, form: Form, args: Any, kwargs: Any) -> Any:
    fn = WithArguments(func, tuple(args)) if args else func
    return FrameCall(fn, form, CallOptions.parse({"kwargs": kwargs}, form.unit)).gather()


class FrameCall(Call):
    """One call of `apply`, from its form to its series or frame."""

    def __init__(self, fn: Any, form: Form, options: CallOptions) -> None:
        super().__init__(options, form.total)
        self._unit = form.unit
        self._form, self._adapter = form, form.adapter
        self._sink = FrameSink(skips=options.skips)
        self._first_failed: DeadLetter | None = None
        builder = self._builder.for_map(fn, options.task)
        self._manager.check(builder)
        self.source = FrameSource(
            builder.serializer, builder.mode.is_durable, form.total, form.piece, form.place_of
        )
        self.source.form = form

    def gather(self) -> Any:
        form, sink = self._form, self._sink
        try:
            driver = self._start(lazy=False, failures_first=self._options.raises)
            for piece in driver.results():
                if isinstance(piece, Results):
                    sink.write(piece.values)
                    # While a result may yet fail, a retry may need its item.
                    driver.delivered(piece.start, len(piece.values), failed=form.may_refuse_results)
                else:
                    sink.reject(piece.at)
                    self._note_failure(driver, piece)
            result = self._assemble(driver)
            self._store_places(driver, sink.failed)
            self._finish()
        except BaseException as error:
            sink.pieces = []  # The traceback keeps the sink, and arrays keep temporary files.
            self._abort(error)
            raise
        if self._first_failed:
            report_failed(len(sink.failed), form.unit, self._first_failed.error)
        return result

    def _assemble(self, driver: MapDriver) -> Any:
        """Join the results. One that fits in no column fails as its item."""
        while True:
            try:
                return self._form.assemble(self._sink.pieces, self._sink.dropped)
            except UnfitResultsError as unfit:
                errors = self._sink.withdraw(unfit.errors)
            reason = "cannot put the result in an Arrow column"
            letters = [
                driver.buffer.mark_failed(at, SerializationError(f"{reason}: {error}"))
                for at, error in errors.items()
            ]
            for letter in letters:
                self._note_failure(driver, letter)

    def _note_failure(self, driver: MapDriver, letter: DeadLetter) -> None:
        if self._options.raises:
            self._store_places(driver, [letter.at])
            self._stop_at(letter)
        if self._options.skips:
            driver.skip(letter)
        else:
            driver.delivered(letter.at, 1, failed=True)
            self._first_failed = self._first_failed or letter

    def _store_places(self, driver: MapDriver, failed: list[int]) -> None:
        """Record the labels of failed items for other processes. Blocks need not have them."""
        if failed and self._builder.mode.is_durable:
            places = {str(at): self._form.place_of(at) for at in failed[:_MAX_STORED_PLACES]}
            driver.session.claim.write(runs.add_settings, {PLACES: places})
