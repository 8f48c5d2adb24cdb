import re
from pathlib import Path

import pytest
from support import run_script

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    )


def test_the_readmes_example_runs_and_resumes():
    said = "flexiq-mp: run 'frame': reusing 2 results; running 1 new item\n"
    assert run_script(examples("README.md")) == ("5035\n", said)
    out, err = run_script(examples("README.md"))
    assert out == "5035\n" and "reusing 50 finished results" in err


def test_the_guides_examples_run():
    source = examples("docs/guide.md")
    assert source.count("assert ") > 10
    assert "Traceback" not in run_script(source)[1]


def test_the_frames_examples_run():
    source = examples("docs/frames.md")
    assert source.count("assert ") > 5
    assert "no result for 1 failed row" in run_script(source)[1]


def test_the_examples_of_what_a_task_sees_run():
    source = examples("docs/tasks.md")
    assert source.count("assert ") > 1
    assert run_script(source) == ("", "")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
