import html
import json
import re
import runpy
import shutil
import subprocess

import pytest
import torch

from dynabackend import explain

MARKUP = '</pre></script><img src="x" onerror="document.title=1">&lt; """'
PROGRAM = f"""
import torch

def program(tensors):
    x = torch.kthvalue(tensors[{MARKUP!r}].sin(), 2).values  # {MARKUP}
    return x.softmax(0)
"""

# Opens the page in a frame, clicks each of its steps, and leaves what was then visible.
DRIVER = """
<iframe srcdoc="{page}" width="1200" height="700"></iframe><pre id="seen"></pre>
<script>
onload = () => {{
  const page = frames[0].document;
  page.querySelectorAll("details").forEach(part => part.open = true);
  const panels = [...page.querySelectorAll("g")].map(box => {{
    box.dispatchEvent(new Event("click"));
    return [box.classList[0], page.querySelector("main").innerText];
  }});
  seen.textContent = JSON.stringify({{panels, title: page.title, images: page.images.length}});
}};
</script>
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "program.py"
    path.write_text(PROGRAM)
    return explain(runpy.run_path(str(path))["program"])({MARKUP: torch.randn(9, 5)})


def test_the_page_stands_alone_and_fits_in_a_notebook(report, tmp_path):
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert not re.search(r"<[^<>]*\b(src|href)=|<img", page)
    assert (
        html.unescape(
            re.fullmatch('<iframe .*?srcdoc="([^"]*)"></iframe>', report._repr_html_())[1]
        )
        == page
    )


def test_the_users_text_stays_out_of_generated_code(report):
    for kernel in report.kernels:
        assert "onerror" not in kernel.generate("triton") + kernel.generate("llvm")


def test_clicking_in_a_browser(report, tmp_path):
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None:
        pytest.skip(f"none of {', '.join(names)} is on the PATH")
    report.save(tmp_path / "report.html")
    driver = tmp_path / "driver.html"
    driver.write_text(DRIVER.format(page=html.escape((tmp_path / "report.html").read_text())))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    dom = subprocess.run(
        [*command, driver.as_uri()], capture_output=True, text=True, timeout=60, check=True
    ).stdout
    seen = json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom, re.DOTALL)[1]))
    assert (seen["title"], seen["images"]) == ("dynabackend report", 0)
    kinds, (overview, sine, fallback, softmax) = zip(*seen["panels"], strict=True)
    assert kinds == ("input", "kernel", "fallback", "kernel")
    assert "bytes moved" in overview and "onerror" in overview
    assert all(part in sine for part in (MARKUP, "sin(in0[i])", "@triton.jit", "define i32"))
    assert "it has no lowering" in fallback and "@triton.jit" not in fallback
    assert "x.softmax(0)" in softmax and MARKUP not in softmax
