"""Tasks that use libraries' objects and settings. A library that is not installed is skipped."""

import pytest

RERUN = """
    import lib
    if sys.argv[1] == "used":
        lib.task(1)
    try:
        same(lib.task, run_id="r")
        print("same")
    except fq.RunMismatchError as error:
        print(error)
"""

PARQUET = """import os, pyarrow.parquet
if not os.path.exists('a.parquet'):
    pyarrow.parquet.write_table(pyarrow.table({'a': [1, 2]}), 'a.parquet', row_group_size=1)
"""
# By the library: a module in which K stands for a setting, and what its task returns.
USES = {
    "babel": ("locale = babel.Locale(['en', 'de'][K])", "locale.months['format']['wide'][x]"),
    "beartype": ("@beartype.beartype\ndef f(x: int): return x * K", "f(x)"),
    "gensim": ("words = gensim.corpora.Dictionary([['aK', 'b', 'c']])", "words[x - 1]"),
    "jinja2": (
        "pages = jinja2.Environment(loader=jinja2.DictLoader({'a': '{{ x }} K'}))",
        "pages.get_template('a').render(x=x)",
    ),
    "jsonschema": ("schema = jsonschema.Draft7Validator({'const': K})", "schema.is_valid(x)"),
    "loguru": (
        "log = loguru.logger\n@log.catch(default=K)\ndef f(x): return log.trace(x)",
        "f(x)",
    ),
    "lxml.etree": ("path = lxml.etree.XPath('K')", "path(lxml.etree.XML('<a/>'))"),
    "marshmallow": (
        "class S(marshmallow.Schema): a = marshmallow.fields.Int(load_default=K)\nschema = S()",
        "schema.load({})",
    ),
    "networkx": ("graph = networkx.path_graph(3 + K)", "graph.degree[x], len(graph.edges)"),
    "pandera.pandas": (
        "import pandas\ncolumn = pandera.pandas.SeriesSchema(int, pandera.Check.lt(1K))",
        "len(column.validate(pandas.Series([x])))",
    ),
    "pint": (
        "units = pint.UnitRegistry()\nunits.define('pace = 1K * dm')",
        "(x * units.kilopace).to_base_units().to('mile').magnitude",
    ),
    "pyarrow.dataset": (
        PARQUET + "rows = pyarrow.dataset.dataset(['a.parquet'] * (1 + K))",
        "rows.count_rows(filter=pyarrow.dataset.field('a') > x)",
    ),
    "ratelimit": ("@ratelimit.limits(calls=1K, period=900)\ndef f(x): return x", "f(x)"),
    "spacy": (
        "nlp = spacy.blank('en')\nnlp.vocab['cat'].is_stop = bool(K)",
        "nlp('cat zebra')[0].is_stop",
    ),
    "sqlalchemy": (
        "engine = sqlalchemy.create_engine('sqlite:///K.db')",
        "sqlalchemy.inspect(engine).get_table_names()",
    ),
    "statsmodels.api": (
        "fit = statsmodels.api.OLS([1, 3, 4 + K], [1, 2, 3]).fit()",
        "float(fit.rsquared)",
    ),
    "tenacity": (
        "@tenacity.retry(stop=tenacity.stop_after_attempt(1 + K))\ndef f(x): return x",
        "f(x)",
    ),
    "typeguard": ("@typeguard.typechecked\ndef f(x: int) -> int: return x * K", "f(x)"),
}


@pytest.mark.parametrize("library", USES)
def test_a_new_process_reruns_even_after_using_it_and_refuses_an_edit(project, library):
    pytest.importorskip(library.partition(".")[0])
    text = "import {}\n{}\ndef task(x): return {}".format(library, *USES[library])
    assert project(RERUN, "new", lib=text.replace("K", "0")) == "same"
    assert project(RERUN, "used") == "same"
    assert "changed" in project(RERUN, "new", lib=text.replace("K", "1"))


FAKER = "fake = faker.Faker()\n"
PINT = "u = pint.UnitRegistry()\n"
CONTEXT = PINT + "c = pint.Context('c')\nc.redefine('mile = 1K * m')\nu.add_context(c)\n"
# The library, a module in which K stands for a setting, and an expression for its task.
EDITS = {
    "locale": (
        "faker",
        "fake = faker.Faker(['en_US', 'de_DE'][K])\nfaker.Faker.seed(0)",
        "fake.name()",
    ),
    "shared seed": ("faker", FAKER + "faker.Faker.seed(K)", "fake.name()"),
    "own seed": ("faker", FAKER + "fake.seed_instance(K)", "fake.name()"),
    "seed and draw": ("faker", FAKER + "fake.random.seed(K)\nfake.name()", "fake.name()"),
    "prefix": ("pint", PINT + "u.define('lots- = 1K')", "u('lotsmeter').to('m')"),
    "system": ("pint", PINT + "u.default_system = ['mks', 'cgs'][K]", "u('m').to_base_units()"),
    "quantity": ("pint", PINT + "u.define('pace = 1K * m')\nq = u('pace')", "q.to('m')"),
    "context": ("pint", CONTEXT + "u.enable_contexts('c')", "u('mile').to('m')"),
    "context or none": ("pint", CONTEXT + "if K: u.enable_contexts('c')", "u('mile').to('m')"),
    "argument of a context": (
        "pint",
        PINT + "u.enable_contexts('sp', n=1 + K)",
        "u('nm').to('THz')",
    ),
    "cache of a redefined unit": (
        "pint",
        PINT + "u.define('pace = 1K * m')\nu('pace').to('m')\nu.define('pace = 5 * m')",
        "u('pace').to('m')",
    ),
    "kind of check": (
        "pandera.pandas",
        "check = [pandera.Check.lt, pandera.Check.le][K](5)",
        "check",
    ),
    "hook": (
        "marshmallow",
        "class S(marshmallow.Schema):\n"
        " @[marshmallow.pre_dump, marshmallow.post_load][K]\n"
        " def hook(self, data, **_): return 5",
        "S().load({})",
    ),
    "schema given by name": (
        "marshmallow",
        "class Inner(marshmallow.Schema): a = marshmallow.fields.Int(load_default=K)\n"
        "class S(marshmallow.Schema): inner = marshmallow.fields.Nested('Inner')",
        "S().load({'inner': {}})",
    ),
    "row groups": (
        "pyarrow.dataset",
        PARQUET + "[whole] = pyarrow.dataset.dataset('a.parquet').get_fragments()\n"
        "part = whole.subset(row_group_ids=[0]) if K else whole",
        "part.count_rows()",
    ),
    "file of a dataset": (
        "pyarrow.dataset",
        "import os\n"
        "if not os.path.exists('K'): open('K', 'w').close(); open('a.csv', 'w').write('a\\n1K')\n"
        "rows = pyarrow.dataset.dataset('a.csv', format='csv')",
        "rows.to_table().to_pylist()",
    ),
    "given cache": ("toolz", "f = toolz.memoize(lambda x: x, cache={1: K})", "f(x)"),
    "link of an earlier text": (
        "markdown",
        "pages = markdown.Markdown()\npages.convert('[a]: /K')\npages.convert('b')",
        "pages.convert('[a]')",
    ),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edit_beside_what_does_not_count_is_refused(project, case):
    pytest.importorskip(EDITS[case][0].partition(".")[0])
    text = "import {}\n{}\ndef task(x): return str({})".format(*EDITS[case])
    script = """
        import lib
        try:
            print(fq.map(lib.task, [1], workers=1, run_id="r"))
        except fq.RunMismatchError:
            print("refused")
    """
    first = project(script, lib=text.replace("K", "0"))
    assert project(script) == first != "refused"
    assert project(script, lib=text.replace("K", "1")) == "refused"


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("x * 2", "x * 3"), ("x + 2", "x + 3"), ("-> int", "-> str")],
    ids=["none", "function", "method", "annotation"],
)
def test_code_that_typeguard_recompiles_is_edited_only_if_its_file_is(project, old, new):
    pytest.importorskip("typeguard")
    lib = """
        from typeguard import typechecked
        @typechecked
        class Adder:
            def add(self, x: int): return [x + 2 for _ in "a"]
        @typechecked
        def task(x: int) -> int: return x * 2 + Adder().add(x)[0]
    """
    script = """
        import lib, pathlib
        file = pathlib.Path("lib.py")
        file.write_text(file.read_text().replace(*sys.argv[1:]))
        print(refusal(lambda: same(lib.task)) if sys.argv[1] else same(lib.task))
    """
    assert ("edited after" if old else "[5, 8]") in project(script, old, new, lib=lib)


SETTINGS = "FIRST = '1'\nSECOND = '2'\nUNUSED = 3"
PATHS = """
    import os
    from lxml import etree
    import settings
    from settings import FIRST as first
    def make(): return etree.XPath(settings.SECOND + ' + 4')
    paths = {'a': etree.XPath(first)}
    paths.update(b=make())
    log = open(f'{os.getpid()}.log', 'a')
    other = 5
    def task(x): return [path(etree.XML('<a/>')) for path in paths.values()], log.closed
    if __name__ == '__main__': paths.pop(6)
"""


@pytest.mark.parametrize("digit", "123456")
def test_the_source_that_makes_an_unpicklable_variable_stands_for_it(project, digit):
    assert project(RERUN, "new", lib=PATHS, settings=SETTINGS) == "same"
    edited = {"lib": PATHS.replace(digit, "9"), "settings": SETTINGS.replace(digit, "9")}
    outcome = project(RERUN, "new", **edited)
    assert ("the code that makes lib.paths changed" if digit in "124" else "same") in outcome
    assert (outcome == "same") == (digit not in "124")


@pytest.mark.parametrize(
    "making",
    [
        "from deep.settings import *\npath = XPath(TEXT)",
        "import deep.settings\npath = XPath(deep.settings.TEXT)",
        "try: from deep.settings import TEXT\nexcept ImportError: pass\npath = XPath(TEXT)",
        "def set_up():\n global path\n path = XPath('K')\nset_up()",
        "path = XPath('K')\nlong = " + " + ".join(["len('')"] * 1200),
    ],
    ids=["star", "dotted", "try", "global", "long"],
)
def test_an_edit_is_seen_however_it_gets_to_an_unpicklable_variable(project, making):
    lib = f"from lxml.etree import XML, XPath\n{making}\ndef task(x): return path(XML('<a/>'))"
    for digit, outcome in ("1", "same"), ("2", "makes lib.path changed"):
        modules = {"lib": lib.replace("K", digit), "deep__settings": f"TEXT = '{digit}'"}
        assert outcome in project(RERUN, "new", **modules)


def test_a_new_password_or_an_edit_beside_a_lock_is_no_change(project):
    lib = """
        import threading
        PASSWORD = 'K'
        def connect(password): return open(__file__)
        def make(): return {'lock': threading.Lock(), 'size': 0 * K}
        connection = connect(PASSWORD)
        state = make()
        def task(x): return connection.closed, state['size']
    """
    assert [project(RERUN, "new", lib=lib.replace("K", k)) for k in "12"] == ["same", "same"]


# By the library: a module in which only text names `value`, and what its task returns.
IN_TEXT = {
    "pandas": ("value = K", "len(pandas.DataFrame({'a': [1, 2]}).query('a > @value'))"),
    "pandas.io": (
        "value, rule = K, 'a + @value'",
        "pandas.DataFrame({'a': [x]}).eval(rule).tolist()",
    ),
    "builtins": ("value = K", "eval('value + x')"),
    "os": ("value = K", "globals().get('value')"),
    "sys": ("value = K", "getattr(sys.modules[__name__], 'value', None)"),
    "numexpr": ("value = K", "int(numexpr.evaluate('value + x'))"),
    "duckdb": (
        "import pandas\nvalue = pandas.DataFrame({'a': [K]})",
        "duckdb.sql('select a from value').fetchall()",
    ),
    "patsy": (
        "import numpy as np\ndef value(a): return a + K",
        "patsy.dmatrices('a ~ value(np.abs(a))', {'a': [x]})[1].tolist()",
    ),
}


@pytest.mark.parametrize("library", IN_TEXT)
def test_a_global_that_only_text_names_travels_and_decides_a_rerun(project, library):
    pytest.importorskip(library)
    text = "import {}\n{}\ndef task(x): return {}\n".format(library, *IN_TEXT[library])
    first, second = text.replace("K", "0"), text.replace("K", "1")
    project(f"{first}same(task)\n{second}import lib; lib.value = value; same(lib.task)", lib=first)
    assert project(RERUN, "new") == "same"
    assert "value changed" in project(RERUN, "new", lib=second)


def test_a_script_dispatches_by_the_start_of_a_name(project):
    project(
        """
        def op_double(x): return 2 * x
        def op_square(x): return x * x
        same(lambda name: globals()[f"op_{name}"](3), ["double", "square"])
        """
    )


def test_a_word_that_only_looks_like_such_a_name_brings_nothing(project):
    project(
        """
        import sqlite3, threading
        orders = y = example = limit = threading.Lock()
        def main(): return orders
        def task(limit):
            query = "select 'y ~ x, to a@example.org' as orders"
            rows = sqlite3.connect(":memory:").execute(query).fetchall()
            return rows, "main() takes ~1s", eval("limit + 1")
        same(task)
        """
    )


SETTINGS_AND_USES = {
    "gmpy2": ("gmpy2.get_context().precision = 200", "str(gmpy2.sqrt(x + 1))"),
    "jax": ("jax.config.update('jax_enable_x64', True)", "float(jax.numpy.sin(x))"),
    "langdetect": ("langdetect.DetectorFactory.seed = 0", "langdetect.DetectorFactory.seed"),
    "pendulum": ("pendulum.set_locale('de')", "pendulum.date(2020, x, 1).format('MMMM')"),
    "plotly.io": ("plotly.io.templates.default = 'ggplot2'", "plotly.io.templates.default"),
    "rdkit.Chem": (
        "rdkit.Chem.SetDefaultPickleProperties(rdkit.Chem.PropertyPickleOptions.AllProps)",
        "rdkit.Chem.GetDefaultPickleProperties()",
    ),
}


@pytest.mark.parametrize("library", SETTINGS_AND_USES)
def test_a_setting_of_a_library_reaches_tasks(project, library):
    pytest.importorskip(library.partition(".")[0])
    setting, use = SETTINGS_AND_USES[library]
    task = f"import {library}\ndef task(x): return {use}"
    project(f"{task}\nbefore = same(task)\n{setting}\nassert same(task) != before")
