import re
import subprocess
import sys

import pytest
import torch

from dynabackend.__main__ import main
from dynabackend.ops.registry import LOWERINGS, aten
from dynabackend.report import demo
from dynabackend_codegen.cache import DiskCache

SCRIPT = """
import sys
import torch
from neighbour import SCALE

@torch.compile(options={"triton.cudagraphs": False})
def scaled(x):
    return x.sin() * SCALE

class Squash(torch.nn.Module):
    def forward(self, x):
        return x.tanh()

model = Squash()
model.compile(mode="max-autotune")
if __name__ == "__main__":
    print("result", float(model(scaled(torch.zeros(3))).sum()), sys.argv[1:])
    sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("SCALE = 2")
    (tmp_path / "script.py").write_text(SCRIPT)
    yield str(tmp_path / "script.py")
    sys.modules.pop("neighbour", None)


@pytest.fixture
def brief_demo(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(demo, "_ROUNDS", 1)


def test_demo(brief_demo, capsys):
    assert main([]) == 0
    output = capsys.readouterr().out
    assert "fused in 1 kernel: exp, mul, neg, pow, sub, sum" in output
    assert output.count("agrees with eager") == len(re.findall(r"ms: \d+\.\d+x", output)) == 2


def test_demo_fails_on_a_wrong_answer(brief_demo, capsys, monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.exp.default, LOWERINGS[aten.sin.default])
    assert main([]) == 1
    assert "DIFFERS from eager" in capsys.readouterr().out


def test_explain_a_script(script, tmp_path, capsys):
    original, page = torch.compile, tmp_path / "report.html"
    assert main(["explain", "--html", str(page), script, "--status", "3"]) == 3
    output = capsys.readouterr().out
    assert "result 0.0 ['--status', '3']" in output and "return x.sin() * SCALE" in output
    assert "2 graphs, 2 kernels" in output and "@triton.jit" in page.read_text()
    assert torch.compile is original


def test_time_a_script(script, capsys):
    assert main(["explain", "--timed", script, "--status", "0"]) == 0
    output = capsys.readouterr().out
    assert "as measured over the whole script" in output
    assert sum(map(float, re.findall(r"([\d.]+)% .* kernel ", output))) == pytest.approx(100, 0.01)


def test_a_script_that_raises_is_still_explained(script, capsys):
    assert main(["explain", "--target", "cuda:90", script]) == 1
    output = capsys.readouterr()
    assert "IndexError" in output.err and "2 graphs, 2 kernels" in output.out


def test_a_script_that_compiles_nothing(tmp_path, capsys):
    (tmp_path / "empty.py").touch()
    assert main(["explain", str(tmp_path / "empty.py")]) == 1
    assert "ran no graph through torch.compile" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "missing.py"], "there is no file 'missing.py'"),
        (["explain", "--target", "tpu", __file__], "Valid targets"),
        (["cache"], "required"),
        (["frobnicate"], "invalid choice"),
    ],
)
def test_mistakes_exit_with_2(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_info_and_cache_clear(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DYNABACKEND_CACHE_DIR", str(tmp_path / "cache"))
    DiskCache().put("key", b"code")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"{tmp_path / 'cache'}: 1 entries" in output and "-bit vectors" in output
    assert main(["cache", "clear"]) == 0
    assert DiskCache().get("key") is None


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_help_needs_no_torch():
    result = python("-X", "importtime", "-m", "dynabackend", "--help")
    assert "explain" in result.stdout and "torch" not in result.stderr
