"""Random graphs, throttles, failures, restarts and orders of events."""

from collections import Counter

import pytest
from engine.simulation import (
    Simulation,
    block_of,
    expected_total,
    folded,
    small_fold_tree,
    total_in,
    values_of,
)
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from flexiq_mp import Throttle, Workflow, result_of
from flexiq_mp._model.records import NodeKind, Role, RunKind
from flexiq_mp._scheduling.tracker import Tracker
from flexiq_mp._store import blocks, queries, status_queries
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.database import Store

throttles = st.builds(
    Throttle, st.integers(1, 3), st.none() | st.integers(1, 3), st.none() | st.integers(0, 5)
)
verdicts = st.lists(st.sampled_from(["ok"] * 6 + ["error", "error", "crash"]), max_size=6)


@pytest.fixture(autouse=True)
def many_ranges(monkeypatch):
    small_fold_tree(monkeypatch)


@st.composite
def graphs(draw):
    workflow = Workflow("w").step("s0", print)
    for number in range(1, draw(st.integers(2, 7))):
        name, earlier = f"s{number}", list(workflow.steps)
        fan_outs = [n for n in earlier if workflow.steps[n].plan.kind is NodeKind.FAN_OUT]
        options = {
            "max_retries": draw(st.integers(0, 2)),
            "retry_delay": draw(st.sampled_from([0, 5])),
            "priority": draw(st.integers(0, 1)),
        }
        kind = draw(st.sampled_from(["fan_in", "reduce"] * bool(fan_outs) + ["fan_out", "step"]))
        condition = draw(st.sampled_from(["on_success", "on_success", "always", "on_failure"]))
        if kind == "fan_out":
            workflow.fan_out(
                name,
                print,
                after=draw(st.sampled_from(earlier + fan_outs)),
                kwargs={
                    n: result_of(n) for n in draw(st.sets(st.sampled_from(earlier), max_size=1))
                },
                flatten=draw(st.booleans()),
                on_error=draw(st.sampled_from(["raise", "skip", "collect"])),
                **options,
            )
        elif kind == "reduce":
            workflow.reduce(name, max, after=draw(st.sampled_from(earlier + fan_outs)), **options)
        elif kind == "fan_in":
            after = draw(st.sampled_from(fan_outs))
            workflow.fan_in(name, print, after=after, condition=condition, **options)
        else:
            after = draw(st.lists(st.sampled_from(earlier), max_size=3, unique=True))
            workflow.step(name, print, after=after, condition=condition if after else "always")
    return {name: step.plan for name, step in workflow.steps.items()}


class Machine(RuleBasedStateMachine):
    @initialize(
        plans=graphs(), throttle=throttles, slots=st.integers(1, 4), width=st.integers(0, 12)
    )
    def begin(self, plans, throttle, slots, width):
        self.plans, self.width = plans, width
        self.store = Store()
        self.new_simulation = lambda: Simulation(self.store, {"default": throttle}, slots, width)
        self.sim = self.new_simulation()
        self.session = self.sim.submit("w", RunKind.WORKFLOW, list(plans.values()))
        self.key = self.session.claim.run
        self.succeeded, self.charged = Counter(), Counter()
        self.sim.turn()

    def answer(self, name, index):
        """What an item returns. A flattened child has up to 2 values, and sometimes 4."""
        count = (0, 1, 2, 1, 4, 0, 0)[index % 7]
        return [[index, at] for at in range(count)] if self.plans[name].flatten else index

    def items_of(self, plan):
        """A fan-out's items, by the plain loop over its source's outcomes."""
        source = self.plans[plan.source]
        if not source.kind.has_children:
            return [*range(self.width)]
        items = []
        for index in range(len(self.items_of(source))):
            if self.succeeded[source.name, index]:
                answer = self.answer(source.name, index)
                items += answer if source.flatten else [answer]
            elif source.on_error != "skip":
                items.append(f"failed {source.name}[{index}]")
        return items

    def result_of(self, batch, index):
        plan = self.plans[batch.task.step]
        if batch.task.kind == "fold":
            return folded(batch)
        if plan.kind is NodeKind.REDUCE:
            expected = expected_total(dict(enumerate(self.items_of(plan))))
            assert total_in(batch.inputs[0].results) == expected, "each value once, and in order"
            return index
        if plan.kind is NodeKind.FAN_OUT:
            assert values_of(batch.blocks)[index] == self.items_of(plan)[index]
        inputs = [*batch.inputs, *batch.task.inputs]
        assert [outcomes.step for outcomes in inputs] == [*plan.inputs]
        for outcomes in inputs:
            found, source = values_of(outcomes.results), self.plans[outcomes.step]
            expected = [(at, self.answer(source.name, at)) for at in sorted(found)]
            assert list(found.items()) == expected, "in item order"
            if outcomes.has_children:
                dead = [letter.at for letter in outcomes.dead]
                count = len(self.items_of(source))
                assert sorted([*found, *dead]) == list(range(count)), "every child settled"
                assert not dead or plan.condition != "on_success" or source.on_error != "raise"
        return self.answer(plan.name, index)

    def report(self, slot, verdicts, final):
        batch = self.sim.pool.held[slot][0].batch
        parts = None
        if batch.task.part_limit is not None:
            parts = [
                block_of(at, [*range(at, min(at + 5, self.width))])
                for at in range(0, self.width, 5)
            ]
        _, outcome = self.sim.report(slot, verdicts, self.result_of, final=final, parts=parts)
        if batch.task.kind == "fold":
            return
        self.succeeded.update((batch.task.step, block.start) for block in outcome.results)
        self.charged.update((batch.task.step, f.at, f.crashed) for f in outcome.faults)

    @precondition(lambda self: self.sim.pool.busy)
    @rule(
        data=st.data(), events=st.lists(st.tuples(verdicts, st.booleans()), min_size=1, max_size=3)
    )
    def workers_report(self, data, events):
        for each, final in events:
            if self.sim.pool.busy:
                self.report(data.draw(st.sampled_from(self.sim.pool.busy)), each, final)
        self.sim.turn()

    @rule()
    def time_passes(self):
        self.sim.now += 6
        self.sim.turn()

    @rule()
    def coordinator_dies_and_another_takes_over(self):
        self.take_over(requeue_failed=False)

    @precondition(lambda self: self.session.has_ended)
    @rule()
    def user_retries(self):
        before = status_queries.status(self.store, self.key).steps
        redone = set()
        for name, plan in self.plans.items():
            has_failed = before[name].state == "failed" or before[name].failed
            if has_failed or redone.intersection(plan.after):
                redone.add(name)
        wiped = {name for name in redone if redone.intersection(self.plans[name].after)}
        self.succeeded = Counter({k: n for k, n in self.succeeded.items() if k[0] not in wiped})
        self.charged = Counter({k: n for k, n in self.charged.items() if k[:2] in self.succeeded})
        self.take_over(requeue_failed=True)

    def take_over(self, requeue_failed):
        self.session.claim.release()
        now, self.sim = self.sim.now, self.new_simulation()
        self.sim.now = now
        claim = Claim(self.store)
        claim.take(self.key)
        self.session = self.sim.load(claim, requeue_failed)
        self.sim.turn()

    @invariant()
    def each_item_succeeds_once_and_is_charged_within_its_budget(self):
        assert set(self.succeeded.values()) <= {1}
        for (step, _, crashed), count in self.charged.items():
            assert count <= 1 + (2 if crashed else self.plans[step].options.max_retries)

    @invariant()
    def rebuilt_tracker_agrees_with_the_live_one(self):
        for run in self.sim.engine.runs.values():
            rebuilt = Tracker(self.store.read(queries.record, self.key))
            assert rebuilt.state == run.tracker.state
            for name, live in run.tracker.nodes.items():
                node = rebuilt.nodes[name]
                assert node.progress() == live.progress()._replace(running=[])
                assert list(node.settled) == list(live.settled)
                assert {at: each[:2] for at, each in node.attempt_counts.items()} == {
                    at: each[:2] for at, each in live.attempt_counts.items()
                }

    def teardown(self):
        if not hasattr(self, "session"):
            return
        for _ in range(1000):
            if self.session.has_ended:
                break
            for slot in self.sim.pool.busy:
                self.report(slot, ["ok"] * 20, final=True)
            self.time_passes()
        assert self.session.has_ended, "something starved"
        self.each_item_succeeds_once_and_is_charged_within_its_budget()
        self.check_final_states()

    def check_final_states(self):
        status = status_queries.status(self.store, self.key)
        tainted = set()
        for node in self.store.read(queries.record, self.key).nodes:
            plan, state = node.plan, node.progress.state
            before = [status.node(name).state for name in plan.after]
            if "failed" in before or tainted.intersection(plan.after):
                tainted.add(plan.name)
            runs = {"on_success": set(before) <= {"completed"}, "on_failure": plan.name in tainted}
            assert (state != "skipped") == runs.get(plan.condition, True)
            done = values_of(self.store.read(blocks.blocks, node.key, Role.RESULTS, 0, 9999))
            count = (
                0
                if state == "skipped"
                else len(self.items_of(plan))
                if plan.kind.has_children
                else 1
            )
            assert sorted([*done, *node.dead]) == list(range(count)), "one outcome for each item"
            assert set(done) == {at for step, at in self.succeeded if step == plan.name}
            assert (state == "failed") == bool(node.dead and plan.on_error == "raise")
        failed = [name for name, step in status.steps.items() if step.state == "failed"]
        assert (status.state, status.failed_step) == (
            ("failed", failed[0]) if failed else ("completed", None)
        )


TestWorkflows = Machine.TestCase
TestWorkflows.settings = settings(max_examples=150, stateful_step_count=30)
