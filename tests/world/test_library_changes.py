"""What the user's code changes in an installed library reaches tasks."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

SHOP = """
    import threading

    RATE = 1
    CODES = {"a": 1}
    api_key = None
    _is_fast, _cache, _session, _is_open = False, None, None, False

    class Config:
        def __init__(self):
            self.currency, self.lock = "EUR", threading.Lock()

        def set_currency(self, currency):
            self.currency = currency

    class Printer:
        formats = {int: str}

        @classmethod
        def add_format(cls, kind, function):
            cls.formats = {**cls.formats, kind: function}

    class Receipt(Printer):
        pass

    class _Cache:
        def get(self):
            return 1

    config = Config()
    set_currency = config.set_currency

    def add_format(kind, function, printer=Printer):
        printer.add_format(kind, function)

    def show(value):
        return Receipt.formats.get(type(value), repr)(value)

    def enable_fast():
        global _is_fast, _cache
        _is_fast, _cache = True, _Cache()

    def _open():
        global _session, _is_open
        if not _is_open:
            _session, _is_open = threading.Lock(), True

    def set_rate(rate):
        global RATE
        _open()
        RATE = rate

    def price(x, _codes=CODES):
        _open()
        with _session:
            return x * RATE * (_cache.get() if _is_fast else 1), config.currency, dict(_codes)
"""


@pytest.fixture
def with_shop(project):
    """Runs a script that can import `shop`, and `mall` which uses it, as installed libraries."""
    folder = Path("site-packages").resolve()
    folder.mkdir()
    (folder / "shop.py").write_text(textwrap.dedent(SHOP))
    (folder / "mall.py").write_text("import shop\ndef buy(x): return shop.price(x)\n")

    def run(script, **modules):
        return project(f"sys.path.append({str(folder)!r})\n{textwrap.dedent(script)}", **modules)

    return run


def test_assignments_mutations_and_setters_arrive_and_so_does_each_later_change(with_shop):
    with_shop(
        """
        import mall, shop
        from shop import CODES as codes, set_currency

        def alias():
            import shop as local
            options = local.config
            options.currency = "CHF"

        def assign(): shop.RATE = 2
        def add(): codes["b"] = 2
        def remove(): del shop.CODES["a"]
        def by_setter(): shop.set_rate(3)
        def by_method(): set_currency("USD")

        seen = [same(mall.buy)]
        for change in assign, add, remove, by_setter, by_method, alias:
            change()
            assert same(mall.buy) not in seen, change
            seen.append(same(lambda x: mall.buy(x)))
        """
    )


def test_a_registry_of_script_code_keeps_its_workers_and_spares_other_tasks(with_shop):
    with_shop(
        """
        import shop

        class Point:
            pass

        shop.add_format(Point, lambda _: "a point", printer=shop.Receipt)
        assert fq.map(lambda _: "shop" in sys.modules, [0], workers=1) == [False]
        workers = set()
        for _ in range(3):
            assert same(lambda _: shop.show(Point())) == ["a point"] * 2
            workers.update(fq.map(lambda _: os.getpid(), [0], workers=1))
        assert len(workers) == 1
        """
    )


def test_a_flag_does_not_travel_without_what_it_stands_for(with_shop):
    with_shop(
        """
        import shop, warnings

        warnings.simplefilter("error")
        shop.enable_fast()
        shop.set_rate(5)
        assert same(shop.price)[0][0] == 5
        """
    )


def test_the_standard_library(project):
    project(
        """
        import builtins, decimal, json, mimetypes, sqlite3, urllib.parse

        def look(_):
            database = sqlite3.connect(":memory:", detect_types=sqlite3.PARSE_COLNAMES)
            rows = database.execute('select ? as "a [loud]"', [1.5]).fetchall()
            database.close()
            url = urllib.parse.urljoin("s3://a/b/", "c")
            return rows, url, mimetypes.guess_type("a.foo"), json.dumps([decimal.Decimal(RATE)])

        json.JSONEncoder.default = lambda _, value: f"number {value}"
        builtins.RATE = 3
        mimetypes.add_type("text/foo", ".foo")
        urllib.parse.uses_netloc.append("s3"); urllib.parse.uses_relative += ["s3"]
        sqlite3.register_adapter(float, lambda x: f"{x:.2f}")
        sqlite3.register_converter("loud", lambda text: text + b"!")
        expected = [(b"1.50!",)], "s3://a/b/c", ("text/foo", None), '["number 3"]'
        assert same(look)[0] == expected
        """
    )


def test_a_patch_holds_for_its_block(with_shop):
    with_shop(
        """
        import functools, shop
        from unittest import mock

        show = shop.show

        @functools.wraps(show)
        def loud(value):
            return show(value) + "!"

        task = lambda x: (shop.show(x), shop.price(x), shop.Receipt.formats.keys() == {int})
        plain = same(task)
        with mock.patch("shop.show", loud):
            assert same(task)[0][0] == "1!"
        with mock.patch.object(shop.Receipt, "formats", {}), mock.patch.dict(shop.CODES, b=2):
            assert same(task) != plain
        with mock.patch.multiple(shop, RATE=4, CODES={}):
            assert same(task) != plain
        TARGET = "shop.Printer.formats"
        with mock.patch(TARGET, {}):
            assert same(task) != plain
        assert same(task) == plain
        """
    )


def test_a_module_gets_the_scripts_change_at_its_import_and_does_not_undo_one(with_shop):
    with_shop(
        """
        import shop
        shop.Money = int
        import setup, tasks
        shop.RATE, tasks.EXTRA = 7, 100
        assert same(tasks.total) == same(tasks.total) == [(107, "USD"), (114, "USD")]
        """,
        setup="import shop\nshop.set_currency('USD')",
        tasks="""
            import shop
            from shop import Money
            shop.RATE = 2
            EXTRA = 0
            def total(x): return Money(shop.price(x)[0]) + EXTRA, shop.price(x)[1]
        """,
    )


def test_futures_and_initializers(with_shop):
    with_shop(
        """
        import shop

        def prepare():
            shop.CODES["worker"] = 1

        with fq.Executor(workers=1, initializer=prepare) as executor:
            for text in "one", "two":
                assert executor.submit(shop.show, 1.5).result() == shop.show(1.5)
                shop.add_format(float, lambda _, text=text: text, printer=shop.Receipt)
                assert executor.submit(shop.show, 1.5).result() == text
                assert "worker" in executor.submit(shop.price, 1).result()[2]
        """
    )


def test_a_change_counts_in_a_rerun_only_of_a_task_that_uses_the_library(with_shop):
    script = """
        import mall, shop
        shop.set_rate({})
        same(lambda x: x, run_id="other", store="runs.db")
        try:
            same(mall.buy, run_id="buy", store="runs.db")
        except fq.RunMismatchError as error:
            print(error)
    """
    assert with_shop(script.format(2)) == with_shop(script.format(2)) == ""
    assert "value shop.RATE changed" in with_shop(script.format(3))


def test_a_change_counts_if_only_the_items_use_the_library(with_shop):
    script = """
        import shop
        shop.RATE = {}
        try:
            same(lambda price: price(1), [shop.price], run_id="a", store="runs.db")
        except fq.RunMismatchError as error:
            print(error)
    """
    assert with_shop(script.format(2)) == with_shop(script.format(2)) == ""
    assert "shop.RATE changed" in with_shop(script.format(3))


def test_a_run_that_a_fixed_function_finished_matches_that_function(with_shop):
    with_shop(
        """
        import shop
        shop.RATE = 2
        fq.map(lambda x: shop.price(None), [1], on_error="collect", run_id="a", store="runs.db")
        fixed = lambda x: shop.price(x)
        assert fq.last_run().retry(fixed).result() == same(fixed, [1], run_id="a", store="runs.db")
        """
    )


def test_a_statement_that_is_new_counts_only_once_it_has_run(with_shop):
    script = """
        import shop
        {}
        try:
            same(shop.price, run_id="a", store="runs.db")
        except fq.RunMismatchError as error:
            print(error)
        {}
    """
    change = "shop.CODES['b'] = 2"
    assert with_shop(script.format("", "")) == with_shop(script.format("", change)) == ""
    assert with_shop(script.format("", "")) == ""
    assert "shop.CODES is new" in with_shop(script.format(change, ""))


def test_text_is_never_stored(with_shop):
    with_shop(
        """
        import pathlib, shop, warnings

        def look(_):
            return len(shop.api_key), len(shop.CODES["login"][1])

        shop.api_key = secret = "".join(reversed("0123456789abcdef"))
        shop.CODES["login"] = "me", secret
        shop.show = lambda _: secret
        assert same(look, run_id="a", store="runs.db")[0] == (16, 16)
        with fq.Executor(workers=1) as executor:
            shop.api_key += "!"
            assert executor.submit(look, 0).result() == (17, 16)
        shop.api_key = secret.upper()  # A key may be rotated.
        same(look, run_id="a", store="runs.db")
        fq.Client("runs.db").submit_map(lambda _: shop.api_key, [0], run_id="b")
        for path in filter(os.path.isfile, pathlib.Path().glob("runs.db*")):
            assert secret.encode() not in path.read_bytes()
        """
    )


def test_another_worker_may_have_its_own_key(with_shop):
    with_shop(
        """
        import shop

        shop.api_key = "0123456789abcdef"
        fq.Client("runs.db").submit_map(lambda _: shop.api_key, [0])
        """
    )
    serve = sys.executable, "-m", "flexiq_mp", "worker", "--store", "runs.db", "--drain"
    served = subprocess.run(serve, capture_output=True, text=True, check=True, timeout=30)
    assert "shop.api_key cannot be copied" in served.stderr


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_resume_that_lacks_a_change_leaves_its_items_to_the_script(with_shop, workers):
    script = """
        import shop

        def task(x):
            assert x == 1 or os.path.exists("ready")
            with open("calls", "a") as file:
                file.write(str(x))
            return shop.config.currency

        shop.config.currency = "Swiss francs"
        print(fq.map(task, [1, 2], workers=1, run_id="a", store="runs.db", on_error="skip"))
        """
    assert with_shop(script) == "['Swiss francs']"
    Path("ready").touch()
    resume = "-m", "flexiq_mp", "resume", "a", "--store", "runs.db", "--workers", workers
    resumed = subprocess.run([sys.executable, *resume], capture_output=True, text=True, timeout=30)
    assert resumed.returncode
    assert "lacks your change to shop.config.currency" in resumed.stdout + resumed.stderr
    assert with_shop(script) == "['Swiss francs', 'Swiss francs']"
    assert Path("calls").read_text() == "12"


@pytest.mark.parametrize(
    "script",
    [
        "import setup\nsame(setup.task)",
        "import setup\nshop.CODES['b'] = 2\nsame(lambda x: shop.price(x)); same(setup.task)",
        "def prepare(): shop.CODES.pop('a'); shop.RATE *= 2\n"
        "prepare()\nsame(shop.price); same(shop.price, initializer=prepare)",
        "shop.RATE *= 2\ndef prepare():\n    shop.RATE *= 2\nsame(shop.price, initializer=prepare)",
        "import functools\n@functools.cache\ndef prepare(): shop.CODES.pop('a')\n"
        "task = lambda x: (prepare(), shop.price(x))\ntask(0); same(task)",
    ],
    ids=["module", "module and script", "initializer", "copied line", "task"],
)
def test_a_statement_that_workers_run_does_not_meet_its_own_effect(with_shop, script):
    setup = "import shop\ndel shop.CODES['a']\nshop.RATE *= 2\ndef task(x): return shop.price(x)"
    with_shop(f"import shop\n{script}", setup=setup)


def test_an_initializer_comes_before_a_library_that_it_imports_and_wins(with_shop):
    with_shop(
        """
        import shop

        def prepare():
            os.environ["WAS_IMPORTED"] = str("shop" in sys.modules)
            import shop as own
            os.environ["RATE"] = str(own.RATE)
            own.CODES["worker"] = 1

        def look(x):
            import shop
            return os.environ["WAS_IMPORTED"], os.environ["RATE"], [*shop.CODES]

        shop.RATE = 3
        shop.CODES["b"] = 2
        assert fq.map(look, [0], initializer=prepare) == [("False", "3", ["a", "b", "worker"])]
        """
    )


def test_a_module_that_workers_cannot_import_does_not_replace_them_for_ever(with_shop):
    with_shop(
        """
        import once, shop

        def task(x):
            if x:
                import once
            return shop.RATE, os.getpid()

        shop.RATE = 3
        with fq.Executor(workers=1, initializer=int) as executor:
            [first], [second] = ([*executor.map(task, [0])] for _ in range(2))
        assert first == second and first[0] == 3
        """,
        once="open('taken', 'x').close()",
    )


def test_each_call_has_its_own_values_whatever_came_between(with_shop):
    with_shop(
        """
        import shop

        def task(_):
            assert os.path.exists("ready")
            return shop.config.currency

        def spoil(_):
            shop.RATE = 0

        with fq.Executor(workers=1) as executor:
            shop.config.currency, shop.RATE = "the first text", 2
            run = executor.submit_map(task, [0])
            run.wait()
            shop.config.currency = "the second text"
            fq.map(spoil, [0], executor=executor)
            assert fq.map(shop.price, [1], executor=executor)[0][:2] == (2, "the second text")
            open("ready", "w").close()
            assert run.retry().result() == ["the first text"]
        """
    )


def test_a_patch_may_use_the_compiled_function_or_class_that_it_replaces(project):
    project(
        """
        import builtins, datetime, functools, warnings

        class Fixed(datetime.date):
            @classmethod
            def today(cls):
                return cls(2020, 1, 2)

        warnings.simplefilter("error")
        datetime.date = Fixed
        builtins.round = functools.partial(lambda real, x, ndigits=1: real(x, ndigits), round)
        for _ in range(2):
            found = same(lambda x: (str(datetime.date.today()), round(x / 3)))
            assert found[0] == ("2020-01-02", 0.3)
        """
    )


@pytest.mark.parametrize(
    ("library", "change", "task"),
    [
        ("yaml", "yaml.add_representer(int, lambda d, _: d.represent_str('n'))", "yaml.dump(x)"),
        ("PIL.Image", "PIL.Image.register_mime('A', 'a/b')", "PIL.Image.MIME.get('A')"),
        (
            "dateutil.parser",
            "dateutil.parser.parserinfo.JUMP.append('um')",
            "dateutil.parser.parser().parse('2020-01-01 um 10:00')",
        ),
        (
            "pyparsing",
            "pyparsing.ParserElement.set_default_whitespace_chars('-')\n"
            "pyparsing.ParserElement.enable_packrat()",
            "pyparsing.Word('a')[...].parse_string('a-a a').as_list()",
        ),
    ],
)
def test_real_libraries(project, library, change, task):
    pytest.importorskip(library)
    project(f"import {library}\n{change}\nsame(lambda x: {task})")


@pytest.mark.parametrize(
    ("target", "task"),
    [
        ("shop.price", "lambda x: shop.price(x)"),
        ("shop.price", "mall.buy"),
        ("own.fetch", "own.task"),
        ("own.fetch", "lambda x: own.fetch(x)"),
        ("own.Client.get", "own.task"),
    ],
)
def test_a_mock_is_refused_and_what_it_stands_for_is_never_called(with_shop, target, task):
    with_shop(
        f"""
        import mall, own, shop
        from unittest import mock

        for options in {{}}, dict(autospec=True):
            with mock.patch({target!r}, return_value=5, **options):
                message = refusal(lambda: fq.map({task}, [1]))
            assert "used the Mock {target.rpartition(".")[2]!r}" in message
        assert not os.path.exists("fetched")
        same({task})
        """,
        own="""
            class Client:
                def get(self): open("fetched", "w").close()
            def fetch(x): return Client().get()
            def task(x): return fetch(x)
        """,
    )


def test_a_mock_stops_only_the_task_that_uses_it(with_shop):
    with_shop(
        """
        import json, own, pathlib
        from unittest import mock

        with mock.patch("json.loads"), mock.patch("own.notify"):
            same(own.task, [1])
            assert "'notify'" in refusal(lambda: fq.map(own.task, [0]))
        with mock.patch("pathlib.PurePath.suffix", new_callable=mock.PropertyMock):
            assert "'suffix'" in refusal(lambda: fq.map(lambda x: pathlib.Path(x).suffix, "a"))
        same(own.count)
        own.spare.count.return_value = 5
        assert "the Mock" in refusal(lambda: fq.map(own.count, [0]))
        """,
        own="""
            import json
            from unittest import mock
            spare = mock.MagicMock(**{"count.return_value": 4})
            def count(x): return spare.count()
            def notify(): pass
            def task(x):
                try:
                    return json.dumps(x) if x else notify()
                except Exception:
                    return None
        """,
    )


def test_a_worker_keeps_its_own_clock_and_a_mock_is_not_mistaken_for_a_value(with_shop):
    with_shop(
        """
        import logging, own, time
        from unittest import mock

        with mock.patch("time.time", return_value=1e9):
            same(lambda x: logging.getLevelName(x))
        with mock.patch("time.perf_counter", wraps=time.perf_counter):
            same(lambda x: time.gmtime(x).tm_sec)
        with mock.patch("own.client", spec=own.Client):
            for task in own.is_client, own.is_named, own.timeout:
                assert "Mock 'client'" in refusal(lambda: fq.map(task, [0]))
        """,
        own="""
            class Client: pass
            client = None
            def is_client(_): return isinstance(client, Client)
            def is_named(_): return client == "gpu"
            def timeout(_): return getattr(client, "_timeout", 0)
        """,
    )


def test_a_file_for_a_librarys_messages_only_warns(with_shop):
    with_shop(
        """
        import functools, shop, warnings

        shop.show = functools.partial(print, file=open("log", "w"))
        warnings.simplefilter("ignore")
        same(shop.price)
        """
    )


def test_a_mock_that_workers_make_too_is_no_obstacle(project):
    project(
        """
        import own, warnings
        from unittest import mock

        def prepare():
            own.fetch = mock.Mock(return_value=3)

        warnings.simplefilter("error")
        prepare()
        assert same(own.task, initializer=prepare)[0] == (3, 4)
        """,
        own="""
            from unittest import mock
            spare = mock.MagicMock(return_value=4)
            def fetch(): return 0
            def task(x): return fetch(), spare()
        """,
    )


def test_a_value_that_cannot_be_pickled_is_refused_until_an_initializer_makes_it(with_shop):
    with_shop(
        """
        import mall, shop, threading

        class Rate:
            lock = None
            def __rmul__(self, x): return 9 * x

        def prepare():
            rate = Rate()
            rate.lock = threading.Lock()
            shop.RATE = rate

        prepare()
        assert "change to shop.RATE" in refusal(lambda: fq.map(mall.buy, [1]))
        late = iter([abs] * 3000 + [mall.buy])
        assert "change to shop.RATE" in refusal(lambda: fq.map(lambda call: call(1), late))
        assert same(mall.buy, initializer=prepare)[0][0] == 9
        same(abs)
        """
    )


@pytest.mark.parametrize(
    "submit",
    ["mall.buy, [1]", "lambda call: call(1), iter([abs] * 3000 + [mall.buy])"],
    ids=["through another library", "through a late item"],
)
def test_another_worker_refuses_text_that_it_lacks(with_shop, submit):
    with_shop(
        f"""
        import mall, shop

        shop.set_currency("Swiss francs")
        fq.Client("runs.db").submit_map({submit})
        """
    )
    serve = sys.executable, "-m", "flexiq_mp", "worker", "--store", "runs.db", "--drain"
    served = subprocess.run(serve, capture_output=True, text=True, timeout=30)
    assert "lacks your change to shop.config.currency" in served.stdout + served.stderr


PREFIX = """
    from lxml import etree
    from lxml.etree import register_namespace

    def task(_):
        return etree.tostring(etree.Element("{urn:a}b"))

    def prepare():
        etree.register_namespace("a", "urn:a")

    def is_refused():
        try:
            same(task)
        except fq.WorkerStartError as error:
            return "called lxml.etree.register_namespace" in str(error)
        return False
"""


@pytest.mark.parametrize(
    "script",
    [
        "assert not is_refused()\nregister_namespace('a', 'urn:a')\nassert is_refused()",
        "assert not is_refused()\nprepare()\nassert is_refused()",
        "def main():\n assert not is_refused()\n prepare()\n assert is_refused()\nmain()",
        "for turn in 0, 1:\n assert is_refused() or not turn\n prepare()",
        "import other\nassert is_refused()\nsame(abs)",
        "import guarded\nassert not is_refused()",
        "prepare()\nassert b'a:b' in same(task, initializer=prepare)[0]",
        "import other\nassert b'a:b' in same(other.task)[0]",
        "import pyarrow\npyarrow.set_cpu_count(1)\nsame(lambda x: pyarrow.scalar(x).as_py())",
        "prepare()\nsame(lambda _: etree.fromstring('<a/>').tag)",
        "[register_namespace(*each) for each in [('a', 'urn:a')]]\nassert is_refused()",
        "class Writer:\n def __init__(self): prepare()\nassert not is_refused()\n"
        "Writer()\nassert is_refused()",
        "import threading\nseen = []\n"
        "thread = threading.Thread(target=lambda: [going.wait(), seen.append(is_refused())])\n"
        "going = threading.Event(); thread.start(); going.set(); thread.join()\n"
        "prepare()\nassert seen == [False]",
        "run = lambda: same(task, run_id='a', store='runs.db')\nrun()\nprepare()\n"
        "try: run()\nexcept fq.RunMismatchError: pass\nelse: assert False",
    ],
    ids=[
        *("top", "helper", "main", "loop", "module", "guard", "initializer", "import", "harmless"),
        *("parsing", "comprehension", "constructor", "thread", "rerun"),
    ],
)
def test_a_compiled_setter_is_refused_once_it_has_run_unless_workers_run_it(project, script):
    call = "etree.register_namespace('a', 'urn:a')"
    project(
        textwrap.dedent(PREFIX) + script,
        other=f"from lxml import etree\n{call}\n"
        "def task(_): return etree.tostring(etree.Element('{urn:a}b'))",
        guarded=f"from lxml import etree\nif __name__ == '__main__':\n    {call}",
    )


def test_a_future_is_refused_after_a_compiled_setter_that_an_earlier_one_preceded(project):
    project(
        textwrap.dedent(PREFIX)
        + "with fq.Executor(workers=1) as executor:\n"
        + "    assert executor.submit(task, 0).result() == task(0)\n"
        + "    prepare()\n"
        + "    assert 'register_namespace' in str(executor.submit(task, 0).exception())"
    )


def test_registering_a_class_from_elsewhere_with_an_abc_is_refused(with_shop):
    with_shop(
        """
        import decimal, numbers

        class Own:
            pass

        def prepare():
            numbers.Real.register(decimal.Decimal)

        task = lambda _: [issubclass(each, numbers.Real) for each in (Own, decimal.Decimal)]
        numbers.Real.register(Own)
        assert same(task)[0] == [True, False]
        prepare()
        assert "called numbers.Real.register" in refusal(lambda: same(task))
        assert same(task, initializer=prepare)[0] == [True, True]
        """
    )
