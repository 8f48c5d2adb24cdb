"""An item that the function holds too is that same object in a worker."""

import textwrap

import pytest

BODIES = """
    import dataclasses, functools, itertools

    class Body:
        def __init__(self, mass):
            self.mass = mass

        def others(self):
            return sum(each.mass for each in bodies if each is not self)

    @dataclasses.dataclass
    class Record:
        mass: int

    class System:
        def __init__(self, members):
            self.members = members

        def place(self, body):
            return self.members.index(body)

    bodies = [Body(n % 5) for n in range(70)]
    weights = {body: n for n, body in enumerate(bodies)}

    def check(task, make, **options):
        expected = [task(item, **options.get("kwargs", {})) for item in make()]
        got = fq.map(task, make(), workers=int(sys.argv[1]), **options)
        assert got == expected, (got, expected)
"""


@pytest.fixture(params=["0", "1"], ids=["inline", "worker"])
def with_bodies(request, project):
    return lambda script: project(textwrap.dedent(BODIES) + textwrap.dedent(script), request.param)


def test_wherever_the_code_holds_them(with_bodies):
    with_bodies(
        """
        for make in (lambda: bodies), (lambda: iter(bodies)), (lambda: bodies[3:5]):
            check(lambda body: weights.get(body), make)
            check(lambda body: body is bodies[3], make)
            check(lambda body: body.others(), make)
            check(lambda body: (body.others(), bodies.index(body)), make)
            check(System(bodies).place, make)
            check(functools.partial(list.index, bodies), make)
            check(lambda body, among: body in among, make, kwargs={"among": set(bodies[::2])})
        """
    )


def test_inside_pairs_and_rows_and_of_any_kind(with_bodies):
    with_bodies(
        """
        check(lambda pair: weights[pair[1]] - pair[0], lambda: enumerate(bodies))
        check(lambda pair: [*map(weights.get, pair)], lambda: [*itertools.pairwise(bodies)])
        nested = lambda: enumerate(itertools.pairwise(bodies))
        for make in nested, lambda: [*nested()]:
            check(lambda pair: [*map(weights.get, pair[1])], make)
        for make in (lambda: [None, *bodies]), (lambda: iter([None, *bodies])):
            check(lambda body: weights.get(body), make)
        check(lambda row: weights[row["body"]], lambda: ({"body": each} for each in bodies))
        for make in Record, lambda n: {"mass": n}, lambda n: [n], lambda n: (n, 0):
            twins = [make(n % 2) for n in range(60)]
            check(lambda own: [each is own for each in twins], lambda: twins)
            check(lambda own: [each is own for each in twins], lambda: iter(twins))
        """
    )


def test_an_item_is_its_value_when_yielded_and_a_result_is_a_copy(with_bodies):
    with_bodies(
        """
        def growing():
            for bodies[0].mass in range(3):
                yield bodies[0]

        masses = fq.map(lambda body: (body.mass, len(bodies)), growing(), workers=int(sys.argv[1]))
        assert [mass for mass, _ in masses] == [0, 1, 2]

        def logging():
            bodies[1].log.clear()
            for n in range(3):
                bodies[1].log.append(n)
                yield bodies[1]

        bodies[1].log = []
        task = lambda body: (len(body.log), len(bodies))
        logs = fq.map(task, logging(), workers=int(sys.argv[1]))
        assert [length for length, _ in logs] == [1, 2, 3]

        def doubled(body):
            body.mass = 2 * weights[body]
            return body

        results = fq.map(doubled, bodies, workers=int(sys.argv[1]))
        assert [each.mass for each in results] == [*range(0, 140, 2)]
        """
    )


def test_another_attempt_does_not_meet_the_changes_of_the_first(with_bodies):
    with_bodies(
        """
        def grow(batch):
            for body in batch:
                body.mass += len(bodies)
            assert all(body.mass != 72 for body in batch)
            return [body.mass for body in batch]

        options = {"batch_size": 4, "on_error": "skip", "max_retries": 1}
        assert fq.map(grow, bodies[:4], workers=int(sys.argv[1]), **options) == [70, 71, 73]
        """
    )


def test_linked_objects_are_compared_once_and_keep_their_links(with_bodies):
    with_bodies(
        """
        import numpy as np

        for at, body in enumerate(bodies):
            body.near, body.first = {bodies[at // 2], bodies[0]}, bodies[0]
            body.place, body.record = np.arange(3) * at, Record(float("nan"))
        check(lambda body: sorted(map(weights.get, body.near)) + [weights[body]], lambda: bodies)
        """
    )


def test_a_retry_with_a_fixed_function(with_bodies):
    with_bodies(
        """
        def broken(body, among):
            return 1 // among.index(body) + weights[body] * 0

        fixed = lambda body, among: among.index(body) - 5
        options = {"kwargs": {"among": bodies[:3]}, "on_error": "collect"}
        fq.map(broken, bodies[:3], workers=int(sys.argv[1]), **options)
        assert fq.last_run().failures()[0].item.mass == 0
        assert fq.last_run().retry(fixed).result() == [-5, 1, 0]
        with fq.Executor(workers=int(sys.argv[1])) as executor:
            run = executor.submit_map(lambda body: 1 // weights[body], bodies[:3])
            run.wait()
            assert run.retry(lambda body: weights[body] - 5).result() == [-5, 1, 0]
        """
    )


def test_a_rerun_in_another_process_runs_only_the_rest(with_bodies):
    script = """
        def task(body):
            assert bodies.index(body) < 30 or os.path.exists("ready")
            with open("calls", "a") as file:
                file.write(".")
            return bodies.index(body)

        options = {"run_id": "a", "store": "runs.db", "on_error": "skip"}
        places = fq.map(task, bodies, workers=int(sys.argv[1]), **options)
        print(sum(places), os.path.getsize("calls"))
        open("ready", "w").close()
    """
    assert with_bodies(script) == f"{sum(range(30))} 30"
    assert with_bodies(script) == with_bodies(script) == f"{sum(range(70))} 70"


def test_a_function_from_another_process_does_not_get_copies_unawares(with_bodies):
    with_bodies(
        "fq.map(lambda b: 1 // weights[b], bodies, run_id='a', store='runs.db', on_error='skip')"
    )
    script = """
        with fq.Executor(workers=1, store="runs.db") as executor:
            run = executor.run("a").retry(lambda body: weights.get(body))
            run.wait()
            print(run.failures()[0].exception)
    """
    assert "make the call again" in with_bodies(script)
