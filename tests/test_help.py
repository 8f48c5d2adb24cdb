"""What `help()` shows of each public name."""

import ast
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import pytest
from support import run_script

import flexiq_mp as fq
from flexiq_mp._model.options import StepKeywords, TaskKeywords

RECORDS = [fq.Failure, fq.RunStatus, fq.NodeStatus, fq.Stats, fq.ParentStats, fq.CsvReport]
STATES = [fq.RunState, fq.NodeState]
STEPS = [fq.Workflow.step, fq.Workflow.fan_out, fq.Workflow.fan_in, fq.Workflow.reduce]
OTHERS = [fq.Workflow, fq.Workflow.to_mermaid, fq.result_of, fq.RunStatus.node]
ERRORS = [getattr(fq, name) for name in fq.__all__ if name.endswith("Error")]
NAMES = [getattr(fq, name) for name in fq.__all__]
CALLS = [
    *filter(inspect.isfunction, NAMES),
    fq.Executor,
    fq.Client,
    fq.Throttle,
    *(
        method
        for owner in (fq.Executor, fq.Run)
        for name, method in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    ),
]


def options_of(call):
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            if unpacked := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
                yield from call.__globals__[unpacked[1]].__annotations__
        elif parameter.default is not parameter.empty:
            yield name


def example(documented):
    return textwrap.dedent(inspect.getdoc(documented).split("Example:\n")[1]) + "\n"


def test_type_checkers_see_the_same_names():
    tree = ast.parse(Path(fq.__file__).read_text("utf-8"))
    imports = next(node for node in tree.body if isinstance(node, ast.If)).body
    seen = {alias.name for node in imports for alias in node.names} - {"*"}
    assert seen | {name for name in dir(fq.errors) if name.endswith("Error")} == set(fq.__all__)
    assert {value.__module__ for value in NAMES} <= {
        "flexiq_mp",
        "flexiq_mp.errors",
        "flexiq_mp.stored",
    }


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__qualname__)
def test_help_has_each_option(call):
    text = inspect.getdoc(call)
    assert [name for name in options_of(call) if not re.search(rf"\b{name}\b", text)] == []


def test_each_name_has_an_example_and_they_all_run():
    methods = [each for each in CALLS if "Example:" in inspect.getdoc(each)]
    documented = [each for each in NAMES if each not in ERRORS] + methods + STEPS + OTHERS
    examples = list(dict.fromkeys(map(example, documented)))
    _, err = run_script(f"""
        import contextlib, os
        import flexiq_mp as fq
        for number, example in enumerate({examples!r}):
            os.mkdir(str(number))
            with contextlib.chdir(str(number)):
                exec(example, {{"__name__": "__main__", "fq": fq}})
    """)
    assert "Traceback" not in err


def test_each_errors_example_raises_it():
    source = "".join(f"print('@{error.__name__}')\n{example(error)}" for error in ERRORS)
    out, _ = run_script("import flexiq_mp as fq\n" + source)
    silent = set(re.findall(r"^@(\w+)\n(?=@|\Z)", out, re.MULTILINE))
    assert silent <= {"PoolError", "MissingExtraError"}  # These need a cluster, or no joblib.


@pytest.mark.parametrize("documented", RECORDS + STATES + STEPS, ids=lambda each: each.__name__)
def test_each_field_and_option_is_described(documented):
    if documented in RECORDS:
        names = {field.name for field in dataclasses.fields(documented) if field.name[0] != "_"}
    elif documented in STATES:
        names = set(documented.__members__)
    else:
        keywords = TaskKeywords if documented is fq.Workflow.fan_out else StepKeywords
        names = {*inspect.signature(documented).parameters, *keywords.__annotations__}
    entries = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(documented), re.MULTILINE)
    assert names - {"self", "options"} <= set(", ".join(entries).split(", "))
