"""Process-wide settings reach tasks, and what tasks do to them does not last."""

import codecs
import decimal
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from support import run_script

import flexiq_mp as fq


def test_the_standard_librarys_settings(project):
    project(
        """
        import calendar, csv, decimal, io, socket, tempfile, xml.etree.ElementTree as tree

        def look(_):
            return (
                decimal.Decimal(2) / 3, sys.getrecursionlimit(), sys.get_int_max_str_digits(),
                calendar.weekheader(2), csv.field_size_limit(), csv.list_dialects(), sys.argv,
                socket.getdefaulttimeout(), tempfile.gettempdir(),
                tree.tostring(tree.Element("{urn:a}b")),
                decimal.getcontext().traps[decimal.Inexact],
            )

        before = same(look)
        decimal.setcontext(decimal.Context(prec=4, rounding=decimal.ROUND_DOWN))
        sys.setrecursionlimit(5000); sys.set_int_max_str_digits(0); calendar.setfirstweekday(6)
        csv.field_size_limit(10); csv.register_dialect("pipes", delimiter="|")
        socket.setdefaulttimeout(3); tempfile.tempdir = "."; tree.register_namespace("a", "urn:a")
        assert same(look) != before
        if os.name == "posix":
            os.umask(0o17)
            assert fq.map(os.umask, [0], workers=1) == fq.map(os.umask, [0], workers=1) == [0o17]
        """,
        "an argument",
    )


def test_libraries_settings_and_plug_ins_also_where_the_task_imports_the_library(project):
    project(
        """
        import matplotlib, mpmath, numpy, pandas, polars, scipy.special, sklearn
        from sklearn.experimental import enable_iterative_imputer

        # A plug-in is imported with its library, and no sooner.
        assert fq.map(lambda _: "sklearn" in sys.modules, [0], workers=1) == [False]

        def look(_):
            import matplotlib, mpmath, numpy, pandas, polars, scipy.special, sklearn
            from sklearn.impute import IterativeImputer
            return (
                IterativeImputer.__name__,
                repr(numpy.array([1 / 3])), numpy.geterr(), scipy.special.geterr()["domain"],
                pandas.Series([1 / 3]).to_string(), str(polars.Series([1 / 3] * 9)),
                sklearn.get_config(), matplotlib.rcParams["font.family"], str(mpmath.pi),
            )

        numpy.set_printoptions(formatter={"float": lambda x: f"<{x:.1f}>"})
        numpy.seterr(all="raise")
        scipy.special.seterr(domain="raise"); pandas.options.display.float_format = "{:.1%}".format
        polars.Config.set_float_precision(1); polars.Config.set_tbl_rows(2)
        sklearn.set_config(assume_finite=True); mpmath.mp.dps = 5
        first = same(look)
        matplotlib.rcParams["font.family"].insert(0, "serif")
        pandas.reset_option("display.float_format"); polars.Config.restore_defaults()
        numpy.set_printoptions(); mpmath.mp.prec = 53
        assert same(look) != first
        """
    )


def test_pytorchs_settings(project):
    pytest.importorskip("torch")
    project(
        """
        import torch
        weight = torch.ones(1, requires_grad=True)
        def look(_): return repr(torch.tensor([1 / 3])), (weight * 2).requires_grad
        torch.set_default_dtype(torch.float64); torch.set_printoptions(precision=2)
        for mode in (torch.no_grad(), torch.inference_mode(), torch.enable_grad()):
            with mode:
                same(look)
        """
    )


def test_a_context_managers_settings_end_with_its_block():
    import numpy as np

    def third(_):
        return decimal.Decimal(1) / 3, np.geterr()["divide"]

    with decimal.localcontext(prec=3), np.errstate(divide="ignore"):
        assert fq.map(third, [0], workers=1) == [(decimal.Decimal("0.333"), "ignore")]
    assert fq.map(third, [0], workers=1) == [third(0)]


def test_an_error_filter_fails_the_item_and_spares_other_warnings():
    class Unconverged(UserWarning):
        pass

    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "did not", Unconverged)
        calls = [("did not converge", Unconverged), ("slow", Unconverged), ("did not", UserWarning)]
        failed, *others = fq.starmap(warnings.warn, calls, on_error="collect")
    assert isinstance(failed.exception, Unconverged) and others == [None, None]


def test_what_a_task_sets_ends_with_its_call_and_what_an_initializer_sets_stays():
    def prepare():
        decimal.getcontext().prec = 7
        os.environ["WORLD_READY"] = "yes"

    def meddle(_):
        context = decimal.getcontext()
        seen = context.prec, context.rounding, os.environ["WORLD_READY"], os.getenv("WORLD_MEDDLED")
        decimal.setcontext(decimal.Context(prec=2, rounding=decimal.ROUND_UP))
        os.environ.update(WORLD_READY="no", WORLD_MEDDLED="yes")
        return seen

    with fq.Executor(workers=1, initializer=prepare) as executor:
        for _ in range(2):
            assert fq.map(meddle, [0], executor=executor) == [(7, "ROUND_HALF_EVEN", "yes", None)]


def test_what_a_module_sets_on_import(project):
    project(
        """
        import decimal, loaded
        decimal.getcontext().prec = 4
        assert same(loaded.third) == ["0.3333"] * 2

        def late(_):
            import lazy
            return loaded.third(0), os.environ["LAZY"]

        first = fq.map(late, [0], workers=1)
        assert fq.map(loaded.third, [0], workers=1) == ["0.3333"]
        assert first == fq.map(late, [0], workers=1) == [late(0)] == [("0.33", "set")]
        """,
        loaded="""
        import decimal
        decimal.getcontext().prec = 9
        def third(_): return str(decimal.Decimal(1) / 3)
        """,
        lazy="import decimal, os\ndecimal.getcontext().prec = 2\nos.environ['LAZY'] = 'set'",
    )


def test_one_hash_seed_unless_the_user_has_chosen(monkeypatch):
    def hashes():
        with fq.Executor(workers=2, max_tasks_per_child=1) as executor:
            return set(fq.map(hash, ["pear"] * 2, executor=executor))

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (default,) = hashes()
    assert fq.map(hash, ["pear"], workers=1) == [default]
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    chosen = int(subprocess.check_output([sys.executable, "-c", "print(hash('pear'))"]))
    assert fq.map(hash, ["pear"], workers=1) == [chosen] != [default]


def test_a_managers_proxy_connects(project):
    project(
        """
        import multiprocessing
        if __name__ == "__main__":
            method = multiprocessing.get_all_start_methods()[0]
            with multiprocessing.get_context(method).Manager() as manager:
                shared = manager.list([5, 6, 7])
                same(lambda at: shared[at])
        """
    )


def test_a_setting_counts_in_the_fingerprint_only_of_those_that_use_it(project):
    project(
        """
        import decimal
        calls = {
            "code": lambda: fq.map(lambda n: decimal.Decimal(n) / 3, [1], run_id="code"),
            "items": lambda: fq.map(lambda n: n / 3, [decimal.Decimal(1)], run_id="items"),
            "neither": lambda: fq.map(lambda n: n / 3, [1], run_id="neither"),
        }
        for call in [*calls.values()] * 2:
            call()
        decimal.getcontext().prec = 3
        assert "'prec' of decimal" in refusal(calls["code"]) and "'prec'" in refusal(calls["items"])
        calls["neither"]()
        """
    )


def test_the_command_line_is_stored_and_counts_only_where_it_is_read(project):
    script = """
        fq.map(abs, [1], run_id="blind", store="blind.db")
        try:
            print(fq.map(lambda _: sys.argv[1], [0], run_id="reads"))
        except fq.RunMismatchError as error:
            print(error)
    """
    assert project(script, "first-argument") == "['first-argument']"
    assert "the command line changed" in project(script, "second")
    assert b"first-argument" not in Path("blind.db").read_bytes()


def test_a_registration_that_cannot_follow_names_the_cure():
    def register():
        codecs.register_error("world-dashes", lambda error: ("-", error.end))

    def encode(text):
        return text.encode("ascii", "world-dashes")

    def notes():
        with pytest.raises(LookupError) as raised:
            fq.map(encode, ["\xe9"])
        return "".join(raised.value.__notes__)

    assert "initializer" not in notes()
    register()
    assert "initializer" in notes()
    with fq.Executor(workers=1, initializer=register) as executor:
        assert fq.map(encode, ["\xe9"], executor=executor) == [b"-"]


@pytest.mark.parametrize(
    ("seeding", "call", "is_said"),
    [
        ("random.seed(0)", "lambda _: random.random(), [1]", True),
        ("np.random.seed(0)", "lambda _: np.random.rand(), [1]", True),
        ("random.seed(0)", "lambda x: choice([x]), [1]", True),
        ("# random.seed(0)", "lambda _: random.random(), [1]", False),
        ("random.seed(0)", "lambda _: random.random(), [1], seed=1", False),
        ("random.seed(0)", "lambda _: random.random(), [1], workers=0", False),
        ("random.seed(0)", "lambda x: random.Random(x).random(), [1]", False),
        ("pass", "lambda x: (np.random.seed(x), np.random.rand()), [1]", False),
    ],
)
def test_one_line_says_that_a_scripts_seed_does_not_reach_workers(seeding, call, is_said):
    _, err = run_script(f"""
        import random
        from random import choice
        import flexiq_mp as fq
        {"import numpy as np" if "np." in call else ""}
        {seeding}
        for _ in range(2):
            fq.map({call})
    """)
    assert err.count("script's seed does not reach") == is_said


def test_that_line_comes_for_futures_too():
    _, err = run_script("""
        import random
        import flexiq_mp as fq
        random.seed(0)
        with fq.Executor(workers=1) as executor:
            for _ in range(2):
                executor.submit(lambda: random.random()).result()
    """)
    assert err.count("script's seed does not reach") == 1
