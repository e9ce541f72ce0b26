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
    x = torch.mode(tensors[{MARKUP!r}].sin(), 1).values  # {MARKUP}
    return x.softmax(0)
"""

# Opens the page in a frame, clicks each of its steps, and leaves what was then visible.
DRIVER = """
<iframe srcdoc="{page}" width="1400" height="800"></iframe><pre id="seen"></pre>
<script>
onload = () => {{
  const page = frames[0].document, main = page.querySelector("main");
  const all = (selector, parent = page) => [...parent.querySelectorAll(selector)];
  const words = box => all("text", box).map(text => text.textContent);
  const click = item => item.dispatchEvent(new Event("click"));
  const overlaps = box => {{
    const spans = all("text", box).map(text => text.getBBox()).filter(span => span.width);
    const end = box.querySelector("rect").getBBox().width;
    const limits = [...spans.slice(1).map(span => span.x), end];
    return spans.some((span, n) => span.x + span.width > limits[n]);
  }};
  const overview = main.innerText;
  all("details").forEach(part => part.open = true);
  const ranked = all("tr[data-panel]").map(row => (click(row), all("g.chosen").map(words)));
  const boxes = all("g[data-panel]").map(box => {{
    click(box);
    return {{kind: box.classList[0], words: words(box), panel: main.innerText}};
  }});
  seen.textContent = JSON.stringify({{
    overview, ranked, boxes, title: page.title, images: page.images.length,
    layers: all("g.layer").map(words), overlaps: all("g[class]").filter(overlaps).map(words),
  }});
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


@pytest.fixture
def browse(tmp_path):
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None:
        pytest.skip(f"none of {', '.join(names)} is on the PATH")

    def browse(report):
        page, driver = tmp_path / "report.html", tmp_path / "driver.html"
        report.save(page)
        driver.write_text(DRIVER.format(page=html.escape(page.read_text())))
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
        dom = subprocess.check_output([*command, driver.as_uri()], encoding="utf-8", timeout=60)
        return json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom, re.DOTALL)[1]))

    return browse


def test_clicking_in_a_browser(report, browse):
    seen = browse(report)
    assert (seen["title"], seen["images"]) == ("dynabackend report", 0)
    assert [box["kind"] for box in seen["boxes"]] == ["input", "kernel", "fallback", "kernel"]
    graph, sine, fallback, softmax = (box["panel"] for box in seen["boxes"])
    assert "bytes moved" in graph and "onerror" in graph
    assert all(part in sine for part in (MARKUP, "sin(in0[i])", "@triton.jit", "define i32"))
    assert "it has no lowering" in fallback and "@triton.jit" not in fallback
    assert "x.softmax(0)" in softmax and MARKUP not in softmax


def test_a_whole_model_in_a_browser(browse):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=3, vocab_size=500, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    with torch.no_grad():
        report = explain(model, timed=True)(torch.randint(500, (2, 48)), use_cache=False)
    seen = browse(report)

    assert [heading for heading, _ in seen["layers"]] == ["model.layers.0-2: 3 x LlamaDecoderLayer"]
    steps = [box for box in seen["boxes"] if box["kind"] != "input"]
    assert len(steps) < len(report.graphs[0].steps) * 0.6 and not seen["overlaps"]
    boxes = {box["words"][0]: box for box in steps}
    assert boxes["lm_head"]["words"][1:4] == ["mm", "f32[96, 500]", ""]
    assert boxes["self_attn.q_proj"]["words"][1:4] == ["mm", "f32[96, 128]", "x3"]
    for part in ("self.q_proj(hidden_states)", "measured", "model.layers.2.self_attn.q_proj"):
        assert part in boxes["self_attn.q_proj"]["panel"]

    share = lambda words: float(words[-1].removesuffix("%"))
    in_steps = 100 * (1 - report.timing.outside_seconds / report.seconds)
    assert sum(share(box["words"]) for box in steps) == pytest.approx(in_steps, abs=1.5)
    assert "as measured over" in seen["overview"]
    chosen = [share(words) for (words,) in seen["ranked"]]
    assert chosen == sorted((share(box["words"]) for box in steps), reverse=True)[:10]
