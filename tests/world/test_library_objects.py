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
    "networkx": ("graph = networkx.path_graph(3 + K)", "graph.degree[x], len(graph.edges)"),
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
}


@pytest.mark.parametrize("library", USES)
def test_a_new_process_reruns_even_after_using_it_and_refuses_an_edit(project, library):
    pytest.importorskip(library.partition(".")[0])
    text = "import {}\n{}\ndef task(x): return {}".format(library, *USES[library])
    assert project(RERUN, "new", lib=text.replace("K", "0")) == "same"
    assert project(RERUN, "used") == "same"
    assert "changed" in project(RERUN, "new", lib=text.replace("K", "1"))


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
