import collections
import functools
import threading
import types

import numpy as np
import pytest
from support import run_script, wait_for_file

import flexiq_mp as fq
from flexiq_mp._pickling.watch import MAX_LENGTH, Watch


def in_dict():
    config = {"a": [{"rate": 0}]}
    return lambda: config["a"][0]["rate"], lambda n: config["a"][0].update(rate=n)


def in_key():
    config = {"0": None}
    return lambda: int(*config), lambda n: (config.clear(), config.update({str(n): None}))


def in_set():
    seen = set()
    return lambda: max(seen), seen.add


def in_array():
    weights = np.zeros(1_000)
    return lambda: weights[-1], weights.fill


def in_frame():
    import pandas as pd

    frame = pd.DataFrame({"a": [0.0]})
    return lambda: frame.iloc[0, 0], lambda n: frame.iloc.__setitem__((0, 0), n)


def in_estimator():
    from sklearn.linear_model import Ridge

    model = Ridge()
    return lambda: model.alpha, lambda n: model.set_params(alpha=n)


def in_instance():
    class Config:
        pass

    config = Config()
    return lambda: config.rate, functools.partial(setattr, config, "rate")


def in_slot():
    class Config:
        __slots__ = ("rate",)

    config = Config()
    return lambda: config.rate, functools.partial(setattr, config, "rate")


def in_class():
    class Config:
        rate = 0

    return lambda: Config.rate, functools.partial(setattr, Config, "rate")


def in_method():
    config = types.SimpleNamespace()

    class Model:
        def rate(self):
            return config.rate

    return lambda: Model().rate(), functools.partial(setattr, config, "rate")


def in_helper():
    queue = collections.deque([0], 1)

    def helper(queue=queue):
        return queue[0]

    return lambda: helper(), queue.append


MAKERS = [
    *(in_dict, in_key, in_set, in_array, in_frame, in_estimator),
    *(in_instance, in_slot, in_class, in_method, in_helper),
]


def test_futures_see_captured_values_as_they_are_at_submit(tmp_path):
    expected = [n for n in range(12) for _ in range(3)]
    futures = {}
    with fq.Executor(workers=1) as executor:
        executor.submit(wait_for_file, tmp_path / "go")
        for make in MAKERS:
            if make is in_estimator:  # The worker would take seconds to import it.
                continue
            read, write = make()
            for at, n in enumerate(expected):
                if at % 3 == 0:
                    write(n)
                futures.setdefault(make.__name__, []).append(executor.submit(read))
        (tmp_path / "go").touch()
    for name, each in futures.items():
        assert [future.result() for future in each] == expected, name


def test_a_class_that_counts_its_instances_does_not_cost_a_thread_for_each(tmp_path):
    class Particle:
        count = 0

        def __init__(self):
            Particle.count += 1

    with fq.Executor(workers=1) as executor:
        executor.submit(wait_for_file, tmp_path / "go")
        before = threading.active_count()
        futures = [executor.submit(lambda each: each.count, Particle()) for _ in range(200)]
        threads = threading.active_count() - before
        (tmp_path / "go").touch()
    assert [future.result() for future in futures] == list(range(1, 201))
    assert threads < 50


@pytest.mark.parametrize("make", [each for each in MAKERS if each not in (in_class, in_method)])
def test_a_watch_is_quiet_until_a_change(make):
    read, write = make()
    write(1)
    watch = Watch(read)
    assert not watch.has_changed()
    write(2)
    assert watch.has_changed()


def test_a_watch_tells_equal_values_of_other_types_and_members_that_move():
    first, second = [1], []
    watch = Watch(first, second)
    second.append(first.pop())
    assert watch.has_changed()
    watch = Watch(second)
    second[0] = 1.0
    assert watch.has_changed()


def test_a_small_value_is_watched_beside_large_ones():
    config = {"model": {"rate": 0}}
    long = list(range(MAX_LENGTH + 1))
    watch = Watch([{"a": n, "b": n, "c": n} for n in range(MAX_LENGTH)], long, config)
    config["model"]["rate"] = 1
    assert watch.has_changed()
    watch = Watch(long)
    long.append(0)
    assert watch.has_changed()


def test_the_first_future_that_reads_the_directory_or_environment_sees_it_as_it_is():
    out, _ = run_script("""
        import os, pathlib
        import flexiq_mp as fq
        def square(x): return x * x
        def imports():
            import os
            return os.listdir()
        os.makedirs("a/b/c"), pathlib.Path("a/b/text").write_text("read")
        for fn, change in [
            (lambda: os.getenv("NEW"), lambda: os.environ.update(NEW="set")),
            (imports, lambda: os.chdir("a")),
            (lambda: open("text").read(), lambda: os.chdir("b")),
        ]:
            with fq.Executor(workers=1) as executor:
                futures = [executor.submit(square, n) for n in range(50)]
                change()
                print(executor.submit(fn).result())
    """)
    assert out == "set\n['b']\nread\n"


@pytest.mark.parametrize("comparison", ["cls.symbol == other.symbol", "'an expression'"])
def test_a_metaclass_may_give_equality_another_meaning(comparison):
    out, _ = run_script(f"""
        import flexiq_mp as fq
        class Unit(type):
            __hash__ = type.__hash__
            def __eq__(cls, other): return cls is other or {comparison}
        class Metres(metaclass=Unit):
            symbol = "m"
            def __init__(self, n): self.n = n
        steps = {{"first": [Metres(1)]}}
        def walk(start): return Metres(start.n + steps["first"][0].n)
        for options in ({{}}, dict(run_id="walks", on_change="restart")):
            for step in (1, 2):
                steps["first"][0].n = step
                print(fq.map(walk, [Metres(10)], store="s.db", **options)[0].n)
    """)
    assert out.split() == ["11", "12"] * 2
