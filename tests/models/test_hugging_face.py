"""Hugging Face's Trainer and accelerate, and saving a model, used as the manual says."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.support import assert_same

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error::dynabackend.errors.FallbackWarning")

SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_attention_heads=2)
IDS = torch.randint(64, (8, 9), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=1)
    return transformers.LlamaForCausalLM(config)


def with_kernels(fn, *args, **kwargs):
    torch._dynamo.reset()
    with torch.profiler.profile() as profile:
        result = fn(*args, **kwargs)
    assert any(event.name.startswith("dynabackend::") for event in profile.events())
    return result


@pytest.fixture(autouse=True)
def own_state():
    """Both libraries keep their settings in the process and in its environment."""
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(True)


def test_trainer(tmp_path):
    def train(model, **options):
        settings = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, max_steps=2, use_cpu=True, **options
        )
        data = [{"input_ids": row, "labels": row} for row in IDS]
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        loss = trainer.train().training_loss
        trainer.save_model()
        return torch.tensor(loss), type(model).from_pretrained(tmp_path)(IDS).logits

    expected, model = train(llama()), llama()
    model.compile(backend="dynabackend")
    assert_same(with_kernels(train, model), expected)
    with torch.compiler.set_stance(force_backend="dynabackend"):
        assert_same(with_kernels(train, llama(), torch_compile=True), expected)


def test_accelerate():
    def train(model):
        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward(model(IDS, labels=IDS).loss)
        optimizer.step()
        return model.state_dict()

    model = llama()
    model.compile(backend="dynabackend")
    assert_same(with_kernels(train, model), train(llama()))


def predict(model, ids):
    return model(ids).logits


LOAD = """
import sys, torch
from tests.models.test_hugging_face import IDS, llama, predict, with_kernels

model = llama().eval().requires_grad_(False)
with open(sys.argv[1], "rb") as file:
    loaded = torch.compiler.load_compiled_function(file)
torch.testing.assert_close(with_kernels(loaded, model, IDS), predict(model, IDS))
try:
    loaded(model.train(), IDS)
except RuntimeError as error:
    assert "training" in str(error)
else:
    sys.exit("the other guards were dropped too")
"""


def test_a_saved_model_needs_no_guard_filter(tmp_path, request):
    model, path = llama().eval().requires_grad_(False), str(tmp_path / "llama.bin")
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(predict, backend="dynabackend", fullgraph=True)
        compiled.aot_compile(((model, IDS), {})).save_compiled_function(path)
    command = [sys.executable, "-c", LOAD, path]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
