"""Random floods of requests against random throttles."""

from collections import Counter

from engine.simulation import Simulation, block_of, values_of
from engine.test_workflow_machine import throttles, verdicts
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.records import ItemChunk, NodeKind, NodePlan, Role, RunKind
from flexiq_mp._model.states import RunState
from flexiq_mp._store import blocks, queries
from flexiq_mp._store.database import Store

requests = st.tuples(
    st.integers(0, 25),
    st.sampled_from(["default", "bulk", "other"]),
    st.integers(0, 1),
    st.sampled_from([None, None, "a", "b"]),
)


class Machine(RuleBasedStateMachine):
    @initialize(default=throttles, bulk=throttles, slots=st.integers(1, 8), seed=st.integers(0, 9))
    def begin(self, default, bulk, slots, seed):
        self.sim = Simulation(Store(), {"default": default, "bulk": bulk}, slots, seed)
        self.sizes, self.parents_of, self.cancelled = {}, {}, set()
        self.offered = []  # requests in the order of their submission

    @rule(flood=st.lists(requests, min_size=1, max_size=4))
    def submit(self, flood):
        for size, queue, priority, key in flood:
            plan = NodePlan("f", NodeKind.MAP, TaskOptions(priority=priority, queue=queue))
            feed = ItemChunk([block_of(0, list(range(size)))] * bool(size), last=True)
            name, recorded = f"r{len(self.sizes)}", {"partition_key": key}
            session = self.sim.submit(name, RunKind.MAP, [plan], [feed], recorded)
            self.sizes[session] = size
            self.offered += self.sim.engine.runs[session].requests.values()
        self.sim.turn()

    @precondition(lambda self: self.sim.pool.busy)
    @rule(data=st.data(), each=verdicts, final=st.booleans(), seconds=st.sampled_from([1e-5, 1]))
    def worker_reports(self, data, each, final, seconds):
        slot = data.draw(st.sampled_from(self.sim.pool.busy))
        self.sim.report(slot, each, lambda _, at: at, final=final, seconds=seconds)
        self.sim.turn()

    @precondition(lambda self: self.sim.engine.runs)
    @rule(data=st.data())
    def cancel(self, data):
        session = data.draw(st.sampled_from(list(self.sim.engine.runs)))
        self.sim.engine.stop(self.sim.engine.runs[session], RunState.CANCELLED)
        self.cancelled.add(session)
        self.sim.turn()

    @invariant()
    def no_parent_exceeds_either_limit(self):
        running, held = Counter(), Counter()
        for slot, assignments in self.sim.dispatcher.busy.items():
            (parent,) = {assignment.parent for assignment in assignments}
            running[parent] += 1
            held[parent] += sum(len(each.indices()) for each in self.sim.pool.held[slot])
        assert sum(running.values()) == len(self.sim.pool.busy)
        for receiver in self.sim.dispatcher.receivers.values():
            limits = receiver.throttle
            for parent in receiver.parents:
                assert parent.running == running[parent] <= parent.concurrency
                assert limits.concurrency_per_parent in (None, parent.concurrency)
                if limits.max_buffered_tasks is not None:
                    waiting = sum(len(piece.items) for piece in parent.pieces)
                    assert held[parent] + waiting <= parent.concurrency + limits.max_buffered_tasks

    @invariant()
    def no_slot_idles_beside_a_task_that_could_start(self):
        if len(self.sim.pool.busy) < len(self.sim.pool.held):
            for receiver in self.sim.dispatcher.receivers.values():
                for parent in receiver.parents:
                    has_task = parent.pieces if receiver.has_queues else receiver.next_for(parent)
                    assert not has_task or parent.running == parent.concurrency

    @invariant()
    def keys_and_small_requests_stay_on_one_parent(self):
        for assignments in self.sim.dispatcher.busy.values():
            for each in assignments:
                request, parent = each.request, each.parent
                if request.partition_key:
                    tie = parent.queue, request.partition_key
                    assert self.parents_of.setdefault(tie, parent) is parent
                run, node = request.owner
                fits = parent.max_queued is not None and self.sizes[run.session] <= parent.capacity
                if fits and node.attempts == node.completed:
                    assert self.parents_of.setdefault(request, parent) is parent

    @invariant()
    def no_request_is_overtaken_by_its_equals(self):
        untouched = set()
        for request in self.offered:
            run, node = request.owner
            receiver = self.sim.dispatcher.receiver_of(request.queue)
            line = receiver, request.priority, request.partition_key
            if request.closed:
                continue
            if len(request.waiting) < self.sizes[run.session]:
                assert line not in untouched
            elif receiver.has_queues and not node.attempts:
                untouched.add(line)

    def teardown(self):
        if not hasattr(self, "sim"):
            return
        while self.sim.pool.busy:
            for slot in self.sim.pool.busy:
                self.sim.report(slot, ["ok"] * 25, lambda _, at: at, final=True)
            self.sim.turn()
            self.no_parent_exceeds_either_limit()
        stats = self.sim.dispatcher.stats()
        assert stats.buffered_requests == 0
        assert all(parent.running == parent.queued == 0 for parent in stats.parents)
        for session, size in self.sizes.items():
            assert session.has_ended, "a request was lost"
            (node,) = self.sim.store.read(queries.record, session.claim.run).nodes
            done = values_of(self.sim.store.read(blocks.blocks, node.key, Role.RESULTS, 0, 99))
            assert session in self.cancelled or sorted([*done, *node.dead]) == list(range(size))


TestThrottle = Machine.TestCase
TestThrottle.settings = settings(max_examples=100, stateful_step_count=30)
