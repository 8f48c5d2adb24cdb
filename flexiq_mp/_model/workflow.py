"""Defines `Workflow`, which builds and checks a graph of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, Unpack

from flexiq_mp._model.fold_options import MISSING, fold_options
from flexiq_mp._model.html import ShownAsHtml
from flexiq_mp._model.options import (
    OnError,
    StepKeywords,
    TaskKeywords,
    TaskOptions,
    check_callable,
    check_choice,
    check_name,
    check_on_error,
    check_optional_integer,
)
from flexiq_mp._model.records import NodeKind, NodePlan
from flexiq_mp._model.references import ResultOf, allow_references_in, references_in
from flexiq_mp.errors import OptionError, WorkflowError
from flexiq_mp.stored import public, stored_name

_CONDITIONS = ("on_success", "on_failure", "always")
_MERMAID_SHAPES = {
    NodeKind.FAN_OUT: '[["{}"]]',
    NodeKind.FAN_IN: '(["{}"])',
    NodeKind.REDUCE: '(["{}"])',
}


@stored_name
class Step(NamedTuple):
    """One step of a workflow: its plan, and the call that it makes."""

    plan: NodePlan
    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}


@public
class Workflow(ShownAsHtml):
    """A workflow is a graph of steps, which `Executor.submit_workflow` runs.

    `step`, `fan_out`, `fan_in` and `reduce` each add one step, after steps that are already there,
    and return the workflow. A notebook shows it as a diagram.

    Args:
        name: The workflow's name, which its runs show.

    Example:
        workflow = (
            fq.Workflow("squares")
            .step("numbers", range, args=(4,))
            .fan_out("square", lambda x: x * x, after="numbers")
            .fan_in("total", sum, after="square")
        )
        with fq.Executor() as executor:
            assert executor.submit_workflow(workflow).result() == 14
    """

    def __init__(self, name: str) -> None:
        check_name("a workflow's name", name)
        self.name = name
        self.steps: dict[str, Step] = {}

    def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *,
        args: tuple[Any, ...] | list[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        after: str | Iterable[str] = (),
        condition: str = "on_success",
        **options: Unpack[StepKeywords],
    ) -> Self:
        """Add a step that calls `fn(*args, **kwargs)` once, and return the workflow.

        Args:
            name: The step's name, which must be new and have no "[".
            fn: The function to call.
            args, kwargs: Its arguments. `result_of(name)` among them stands for an earlier
                step's result, and makes this step wait for that one.
            after: The name or names of further steps to wait for.
            condition: Whether to run once those have ended: "on_success" if all completed,
                "on_failure" if an ancestor failed, or "always". A step that runs after a
                failure gets a `Failure` in place of each missing result.
            max_retries: Further attempts after an exception or a timeout (default 0).
            retry_delay: Seconds before the first retry, doubling after that (default 0).
            task_timeout: Seconds that one attempt may take (default None, for no limit).
            priority: Higher starts first (default 0).
            queue: The queue whose throttle applies (default "default").
            seed: Seeds the global generators of `random`, NumPy and PyTorch (default None).
            memory: The bytes that it needs while it runs (default None, for unknown).

        Example:
            workflow = fq.Workflow("parse").step("number", int, args=("x",), max_retries=1)
            workflow.step(
                "explain",
                lambda failure: type(failure.exception).__name__,
                args=(fq.result_of("number"),),
                condition="on_failure",
            )
            with fq.Executor() as executor:
                assert executor.submit_workflow(workflow).result("explain") == "ValueError"
        """
        if not isinstance(args, tuple | list):
            raise WorkflowError(f"step {name!r}: args must be a tuple, not {type(args).__name__}")
        args, kwargs = tuple(args), _checked_kwargs(name, kwargs)
        inputs = self._inputs(name, (args, kwargs))
        after = tuple(dict.fromkeys(self._predecessors(name, after) + inputs))
        plan = NodePlan(name, NodeKind.STEP, TaskOptions.parse(options), after, condition, inputs)
        return self._add(Step(plan, fn, args, kwargs))

    def fan_out(
        self,
        name: str,
        fn: Callable[..., Any],
        *,
        after: str | Iterable[str] = (),
        kwargs: Mapping[str, Any] | None = None,
        flatten: bool = False,
        on_error: OnError = "raise",
        max_children: int | None = 10_000,
        **options: Unpack[TaskKeywords],
    ) -> Self:
        """Add a step that calls `fn(item)` for each item of a result, and return the workflow.

        Its children are named `name[0]`, `name[1]` and so on. Its result is the list of theirs,
        so another fan-out may follow. The options from `max_retries` on apply to each child.

        Args:
            name: The step's name, which must be new and have no "[".
            fn: The function to call for each item.
            after: The one step whose result has the items: a list, tuple, range, array or
                generator. A string, mapping, set, data frame or scalar fails the fan-out.
            kwargs: Keyword arguments for each child, sent once to each worker. `result_of(name)`
                among them stands for an earlier step's result, and makes this step wait for it.
            flatten: If true, each child returns a list or yields values, and the fan-out's result
                is all of them, in order. Any other kind of result fails that child.
            on_error: What a child that is out of attempts does: "raise" fails the fan-out. With
                "skip" the fan-out completes without that child's result, and with "collect" it has
                a `Failure` in its place. `Run.failures` and `Run.retry` still know the child.
            max_children: More items than this fail the fan-out before any runs. None is no limit.
            batch_size: `fn` gets a list of up to so many items, and returns as many results.
            max_retries: Further attempts after an exception or a timeout (default 0).
            retry_delay: Seconds before the first retry, doubling after that (default 0).
            task_timeout: Seconds that one attempt may take (default None, for no limit).
            priority: Higher starts first (default 0).
            queue: The queue whose throttle applies (default "default").
            seed: Seeds the global generators of `random`, NumPy and PyTorch (default None).
            memory: The bytes that a child needs while it runs, or a function of its item that
                gives them (default None, to learn them).

        Example:
            workflow = fq.Workflow("lengths").step("words", str.split, args=("a bc",))
            workflow.fan_out("length", len, after="words")
            with fq.Executor() as executor:
                run = executor.submit_workflow(workflow)
                assert run.result() == [1, 2] and run.result("length[1]") == 2
        """
        cap = check_optional_integer("max_children", max_children, 0)
        check_on_error(on_error)
        if not isinstance(flatten, bool):
            raise OptionError(f"flatten must be True or False, not {flatten!r}")
        kwargs = _checked_kwargs(name, kwargs)
        inputs = self._inputs(name, kwargs)
        plan = NodePlan(
            name,
            NodeKind.FAN_OUT,
            TaskOptions.parse(options),
            tuple(dict.fromkeys(self._only_predecessor(name, after) + inputs)),
            inputs=inputs,
            max_children=cap,
            flatten=flatten,
            on_error=on_error,
            has_kwargs=bool(kwargs),
        )
        return self._add(Step(plan, fn, (), kwargs) if kwargs else Step(plan, fn))

    def fan_in(
        self,
        name: str,
        fn: Callable[[list[Any]], Any],
        *,
        after: str | Iterable[str] = (),
        condition: str = "on_success",
        **options: Unpack[StepKeywords],
    ) -> Self:
        """Add a step that calls `fn(results)` with a fan-out's results, and return the workflow.

        Args:
            name: The step's name, which must be new and have no "[".
            fn: The function to call once, with the list of results in item order.
            after: The name of the fan-out.
            condition: "on_success", "on_failure" or "always", as for `step`. With the last two,
                the list has a `Failure` for each child that failed.
            max_retries: Further attempts after an exception or a timeout (default 0).
            retry_delay: Seconds before the first retry, doubling after that (default 0).
            task_timeout: Seconds that one attempt may take (default None, for no limit).
            priority: Higher starts first (default 0).
            queue: The queue whose throttle applies (default "default").
            seed: Seeds the global generators of `random`, NumPy and PyTorch (default None).
            memory: The bytes that it needs while it runs (default None, for unknown).

        Example:
            def total(results):
                return sum(each for each in results if not isinstance(each, fq.Failure))

            workflow = fq.Workflow("sum").step("words", str.split, args=("1 x 2",))
            workflow.fan_out("number", int, after="words")
            workflow.fan_in("total", total, after="number", condition="always")
            with fq.Executor() as executor:
                assert executor.submit_workflow(workflow).result("total") == 3
        """
        after = self._only_predecessor(name, after)
        if self.steps[after[0]].plan.kind is not NodeKind.FAN_OUT:
            raise WorkflowError(f"fan-in {name!r} must follow a fan-out, and {after[0]!r} is none")
        plan = NodePlan(name, NodeKind.FAN_IN, TaskOptions.parse(options), after, condition, after)
        return self._add(Step(plan, fn, (ResultOf(after[0]),)))

    def reduce(
        self,
        name: str,
        combine: Callable[[Any, Any], Any],
        *,
        after: str | Iterable[str] = (),
        merge: Callable[[Any, Any], Any] | None = None,
        initial: Any = MISSING,
        **options: Unpack[StepKeywords],
    ) -> Self:
        """Add a step that folds another's values into one total, and return the workflow.

        It works as `fq.reduce` does: on many workers, and with few values in memory at a time.

        Args:
            name: The step's name, which must be new and have no "[".
            combine: Takes a total and a value, and returns the new total.
            after: The name of a fan-out, or of a step that returns a list.
            merge: Joins two totals, the earlier first. It is needed unless `combine` is
                `operator.add`, `mul`, `or_`, `and_`, `min` or `max`.
            initial: The total to start from. With `merge`, it must be neutral.
            max_retries: Further attempts at a range after an exception or a timeout (default 0).
            retry_delay: Seconds before the first retry, doubling after that (default 0).
            memory: The bytes that folding one range needs (default None, to learn that).
            task_timeout: Seconds that one call of `combine` or `merge` may take (default None).
            priority: Higher starts first (default 0).
            queue: The queue whose throttle applies (default "default").
            seed: Is refused. Draw random numbers in the fan-out before this step.

        Example:
            workflow = fq.Workflow("longest").step("words", str.split, args=("a bc",))
            workflow.fan_out("length", len, after="words").reduce("most", max, after="length")
            with fq.Executor() as executor:
                assert executor.submit_workflow(workflow).result() == 2
        """
        after = self._only_predecessor(name, after)
        try:
            kwargs = fold_options(combine, merge, initial)
        except OptionError as error:
            raise WorkflowError(f"step {name!r}: {error}") from None
        plan = NodePlan(name, NodeKind.REDUCE, TaskOptions.parse(options), after, folds=True)
        if plan.options.seed is not None:
            raise WorkflowError(
                f"step {name!r}: a reduce takes no seed. Draw in the fan-out before it, so that"
                " the numbers are part of the values"
            )
        return self._add(Step(plan, combine, (), kwargs))

    def to_mermaid(self) -> str:
        """Return the graph as the text of a Mermaid flowchart.

        Example:
            workflow = fq.Workflow("two").step("a", int).step("b", int, after="a")
            assert "n0 --> n1" in workflow.to_mermaid()
        """
        ids = {name: f"n{position}" for position, name in enumerate(self.steps)}
        lines = ["flowchart TD"]
        for name, step in self.steps.items():
            plan = step.plan
            label = "".join(c if c.isalnum() or c in " -." else f"#{ord(c)};" for c in name)
            lines.append(
                f"    {ids[name]}" + _MERMAID_SHAPES.get(plan.kind, '["{}"]').format(label)
            )
            arrow = "-->" if plan.condition == "on_success" else f"-. {plan.condition} .->"
            for before in plan.after:
                is_keyword = plan.source not in (None, before)
                lines.append(
                    f"    {ids[before]} {'-- kwargs -->' if is_keyword else arrow} {ids[name]}"
                )
        return "\n".join(lines)

    def __repr__(self) -> str:
        names = list(self.steps)
        shown = ", ".join(names[:6]) + (f", and {len(names) - 6} more" if names[6:] else "")
        return f"<Workflow {self.name!r}: {shown or 'no steps'}>"

    def __getstate__(self) -> object:
        allow_references_in([(step.args, step.kwargs) for step in self.steps.values()])
        return self.__dict__

    def _inputs(self, name: str, arguments: object) -> tuple[str, ...]:
        """Return the steps whose results the arguments refer to."""
        names = self._predecessors(name, [each.name for each in references_in(arguments)])
        return tuple(dict.fromkeys(names))

    def _predecessors(self, name: str, after: str | Iterable[str]) -> tuple[str, ...]:
        many = isinstance(after, Iterable) and not isinstance(after, str)
        names: tuple[Any, ...] = tuple(after) if many else (after,)
        for before in names:
            if not isinstance(before, str) or before not in self.steps:
                raise WorkflowError(f"step {name!r} follows {before!r}, which is no earlier step")
        return names

    def _only_predecessor(self, name: str, after: str | Iterable[str]) -> tuple[str, ...]:
        names = self._predecessors(name, after)
        if len(names) != 1:
            raise WorkflowError(f"{name!r} needs exactly one step in `after`, not {len(names)}")
        return names

    def _add(self, step: Step) -> Self:
        name, condition = step.plan.name, step.plan.condition
        try:
            check_name("its name", name)
            check_callable("fn", step.fn)
            check_choice("condition", condition, _CONDITIONS)
        except OptionError as error:
            raise WorkflowError(f"step {name!r}: {error}") from None
        if step.plan.options.batch_size and step.plan.kind is not NodeKind.FAN_OUT:
            raise WorkflowError(f"step {name!r}: batch_size is for a fan-out")
        if callable(step.plan.options.memory) and not step.plan.kind.has_children:
            raise WorkflowError(f"step {name!r} has no items, so memory must be a number of bytes")
        if "[" in name:
            raise WorkflowError(f"step {name!r}: '[' is kept for the names of children")
        if name in self.steps:
            raise WorkflowError(f"workflow {self.name!r} already has a step {name!r}")
        if condition == "on_failure" and not step.plan.after:
            raise WorkflowError(f"step {name!r} could never run: 'on_failure' needs `after`")
        self.steps[name] = step
        return self


def _checked_kwargs(name: str, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise WorkflowError(f"step {name!r}: kwargs must be a dict whose keys are strings")
    return dict(kwargs or {})
