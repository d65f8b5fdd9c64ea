import os
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

import forward_models as fm
import ganinverse as gi

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def get_relative_path(file):
    return os.path.relpath(file, ROOT)


def extract_code(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.dolfinx] * (page.name == "fenicsx.md"))
        for page in PAGES
        if extract_code(page)
    ],
)
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    if page.name == "fenicsx.md":
        pytest.importorskip("dolfinx")
    monkeypatch.chdir(tmp_path)
    # The pages give realistic times; a second is enough to run their code.
    exec(re.sub(r"minutes=[\d.]+", "minutes=0.03", extract_code(page)), {"__name__": "docs"})


def extract_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.M)


def extract_links(page):
    """The file and the anchor of each link within the repository."""
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", extract_prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


def extract_anchors(page):
    """As GitHub names them: a repeated heading gets -1, -2 and so on."""
    headings = re.findall(r"^#+ (.*)", extract_prose(page), re.M)
    names = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {
        f"{name}-{index}" if index else name
        for name, count in names.items()
        for index in range(count)
    }


@pytest.mark.parametrize("page", [*PAGES, ROOT / "data" / "README.md"], ids=get_relative_path)
def test_links_lead_to_files_and_headings(page):
    links = extract_links(page)
    anchors = {
        file: extract_anchors(file) for file, anchor in set(links) if anchor and file.is_file()
    }
    broken_links = [
        (get_relative_path(file), anchor)
        for file, anchor in links
        if not file.exists() or (anchor and anchor not in anchors.get(file, ()))
    ]
    assert broken_links == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {file for file, _ in extract_links(PAGES[0])} == set()


def test_the_api_reference_is_current_and_complete():
    written = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    rendered = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render_page"]()
    assert written.splitlines() == rendered.splitlines(), "Run python docs/make_api.py."

    sections = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", written, re.DOTALL | re.M))
    for module in (gi, gi.fields, gi.mcmc, fm):
        documented_names = set(re.findall(r"^### (\w+)", sections[module.__name__], re.M))
        assert documented_names == set(module.__all__) - {"__version__", "fields", "mcmc"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_berea_example_beats_the_examples_mean(reference_data, tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples" / "berea.py"))["main"]
    main([str(reference_data / "berea" / "berea.npz"), "--out", str(tmp_path), "--minutes", "1.5"])
    prior_mean_error, posterior_error = map(
        float, re.findall(r"RMS error.*: ([\d.]+)", capsys.readouterr().out)
    )
    assert posterior_error < 0.9 * prior_mean_error
    assert (tmp_path / "report.html").exists()
