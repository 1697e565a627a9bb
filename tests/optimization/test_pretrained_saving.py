"""An optimized model is never written where `from_pretrained` would read it back as another model."""

import copy
import io
import pickle
from functools import partial

import huggingface_hub
import pytest
import torch
from tiny import tiny_sam
from tiny_vits import answer, hf_model, hf_sam, images, timm_vit
from torch import nn

import freesam

refusal = partial(pytest.raises, freesam.FreesamError, match=r"save it before freesam\.optimize")
classifier = partial(hf_model, "ViTForImageClassification")


class Holder(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    pass


def holding(**parts):
    holder = Holder()
    for name, part in parts.items():
        holder.add_module(name, part)
    return holder


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda *_, **__: pytest.fail("it made a repo"))


@pytest.mark.parametrize(
    "build", [classifier, partial(hf_model, "Dinov2Model"), hf_sam, lambda: holding(vit=timm_vit())]
)
def test_saving_is_refused_before_anything_is_written(build, tmp_path):
    model = freesam.optimize(build())
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with refusal():
            twin.save_pretrained(tmp_path / "out")
        with refusal():
            twin.push_to_hub("someone/model")
    assert not list(tmp_path.iterdir())


def test_inside_a_wrapper_only_what_was_optimized_refuses(tmp_path):
    other = hf_model("ViTModel")
    for part in other.modules():  # a hook inside a block keeps it from being swapped
        if isinstance(part, nn.Linear):
            part.register_forward_hook(lambda *args: None)
    model = freesam.optimize(nn.ModuleDict({"classifier": classifier(), "other": other}))
    for part in (model.classifier, model.classifier.vit):
        with refusal():
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    other.save_pretrained(tmp_path)
    reloaded = type(other).from_pretrained(tmp_path).to(other.device)
    assert torch.equal(answer(reloaded, images()), answer(other, images()))


def test_a_model_around_the_optimized_one_keeps_its_saved_weights(tmp_path):
    model = classifier()
    model.save_pretrained(tmp_path)
    wanted = answer(model, images())
    freesam.optimize(model.vit)
    with refusal():
        model.save_pretrained(tmp_path)
    assert torch.equal(answer(type(model).from_pretrained(tmp_path).to(wanted.device), images()), wanted)


@pytest.mark.parametrize("build", [timm_vit, tiny_sam])
def test_a_wrapper_made_afterwards_writes_no_weights(build, tmp_path):
    with refusal():
        holding(part=freesam.optimize(build())).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_timms_hub_saving_is_refused(tmp_path):
    model = freesam.optimize(timm_vit())
    with refusal():
        pytest.importorskip("timm.models._hub").save_for_hf(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_state_dict_still_loads_into_a_model_optimized_the_same_way():
    model, other, file = freesam.optimize(classifier()), classifier(), io.BytesIO()
    other.vit.embeddings.position_embeddings.data.zero_()
    torch.save(model.state_dict(), file)
    freesam.optimize(other).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(answer(other, images()), answer(model, images()))
