"""These tests download all-MiniLM-L6-v2 (90 MB) into Hugging Face's cache."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch

import recframe
from recframe.data.catalogue import Catalogue
from recframe.errors import UserError
from recframe.pipeline.text_encoder import TextEncoder

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
# No word of a new item occurs in another item, so only an encoder can relate them.
NAMES = {
    "pet": ["dog leash", "dog bowl", "dog collar", "dog bed", "dog toy"],
    "tea": ["green tea", "black tea", "herbal tea", "mint tea", "white tea"],
}
NEW_NAMES = {"pet": "puppy harness", "tea": "oolong infusion"}
SETTINGS = ["data.item_file=items.csv", "model.dim=8", "model.epochs=1", "baselines=[]"]


@pytest.fixture
def shop(here, monkeypatch):
    """Writes a log and an item file, and returns the list of the texts that get encoded."""
    monkeypatch.setenv("RECFRAME_CACHE", str(here / "cache"))
    items = [f"{group}{i},{name}" for group in NAMES for i, name in enumerate(NAMES[group])]
    items += [f"{group}_new,{name}" for group, name in NEW_NAMES.items()]
    (here / "items.csv").write_text("\n".join(["item,name", *items, "unnamed,", ""]))
    events = [
        f"{group}_user{user},{group}{(user + step) % 5},2024-01-0{step + 1}"
        for group in NAMES
        for user in range(10)
        for step in range(4)
    ]
    (here / "events.csv").write_text("\n".join(["user,item,time", *events, ""]))
    encoded_texts, encode_texts = [], TextEncoder._encode_texts

    def record_texts(encoder, texts):
        encoded_texts.extend(texts)
        return encode_texts(encoder, texts)

    monkeypatch.setattr(TextEncoder, "_encode_texts", record_texts)
    return encoded_texts


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder")
    TextEncoder(MODEL_NAME, True, "cpu", False)._model.save(str(directory), create_model_card=False)
    return directory


@pytest.fixture
def hub_requests(model_directory, monkeypatch):
    """Records and blocks every request to the hub."""
    import huggingface_hub

    requests = []

    def block_request(request, **_):
        requests.append(request)
        raise AssertionError(f"Unexpected request: {request.url}")

    monkeypatch.setattr(huggingface_hub.get_session(), "send", block_request)
    return requests


def train_model(encoder, *overrides, model="content"):
    settings = [*SETTINGS, f"data.encoder={encoder}", *overrides]
    return recframe.train("events.csv", model, settings, output="run", quiet=True)


def test_a_named_model_relates_texts_and_only_fits_need_it(shop, here, monkeypatch, cli):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    run = train_model(MODEL_NAME, "model.match=25")
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"
    assert sorted(shop) == sorted([*NAMES["pet"], *NAMES["tea"], *NEW_NAMES.values()])

    shop.clear()
    with (here / "items.csv").open("a") as file:
        file.write("kettle,electric kettle\n")
    assert "kettle" in recframe.update(run, output="updated", quiet=True).items
    assert shop == ["electric kettle"]

    (here / "items.csv").write_text((here / "items.csv").read_text().rpartition("kettle,")[0])
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    cli("evaluate", "run=run")
    for group in NAMES:
        suggestions = recframe.load("run").recommend([f"{group}0"], 1, only=["pet_new", "tea_new"])
        assert suggestions[0].item == f"{group}_new"


def test_a_saved_run_sends_no_request(shop, here, hub_requests, model_directory, monkeypatch):
    train_model(os.path.relpath(model_directory))
    assert str(model_directory) not in (here / "run/model/model.json").read_text()
    record = (here / "run/run.json").read_text()
    assert json.loads(record)["config"]["data"]["encoder"].startswith("/")
    monkeypatch.setenv("RECFRAME_TEST_SECRET", "made-up-secret")
    for name in ("example/not-downloaded", "example/${oc.env:RECFRAME_TEST_SECRET}"):
        values = json.loads(record)
        values["config"]["data"]["encoder"] = name
        (here / "run/run.json").write_text(json.dumps(values))
        with pytest.raises(UserError, match=r"data\.encoder_download=true") as error:
            recframe.update("run", quiet=True)
        assert "made-up-secret" not in str(error.value)
    assert not hub_requests


@pytest.mark.parametrize("fault", ["module class", "model class", "pickled weights"])
def test_a_model_with_code_or_pickles_is_refused(here, hub_requests, model_directory, fault):
    directory = shutil.copytree(model_directory, here / "model", copy_function=os.symlink)

    def edit_json(name, edit):
        values = json.loads((directory / name).read_text())
        edit(values)
        (directory / name).unlink()
        (directory / name).write_text(json.dumps(values))

    (directory / "custom.py").write_text(f"open({str(here / 'executed')!r}, 'w')")
    if fault == "module class":
        edit_json("modules.json", lambda modules: modules[0].update(type="custom.Module"))
    elif fault == "model class":
        classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
        edit_json("config.json", lambda config: config.update(model_type="x", auto_map=classes))
    else:
        (directory / "model.safetensors").unlink()
        torch.save({}, directory / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"Could not load data\.encoder="):
        TextEncoder(str(directory), True, "cpu", False)(["tea"])
    assert not (here / "executed").exists()
    assert not hub_requests


def test_vectors_equal_the_library_and_depend_on_the_weights(shop, model_directory):
    texts = ["green tea", "", "photo.png", "a longer text about tea", "green tea"]
    encoder, state = TextEncoder(str(model_directory), False, "cpu", True), torch.get_rng_state()
    vectors = encoder(texts)
    assert torch.equal(torch.get_rng_state(), state)
    expected = encoder._model.encode(texts) * np.array([bool(text) for text in texts])[:, None]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert len(shop) == 3

    other = TextEncoder(str(model_directory), False, "cpu", True)
    next(other._model.parameters()).data.mul_(2)
    assert not np.allclose(other(texts), vectors, atol=1e-3)


def test_without_the_extra_only_models_with_features_fail(shop, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match=r"data\.encoder needs .*\[encoder\]"):
        train_model(MODEL_NAME)
    shutil.rmtree("run", ignore_errors=True)
    assert train_model(MODEL_NAME, model="item2vec").recommend(["tea0"], 1)


def test_an_item_text_joins_its_text_and_category_features():
    catalogue = Catalogue(
        ["a", "b"],
        names=["Mug", None],
        categories=[["Home", "Kitchen"], []],
        columns={"price": np.array([1.0, 2.0]), "note": ["private", "private"]},
        feature_keys=["name", "category", "price"],
        encoder=list,
    )
    assert catalogue.features()["data.encoder"] == ["Mug. Home, Kitchen", ""]
    assert list(catalogue.features(encode=False)) == ["name", "category", "price"]
    with pytest.raises(UserError, match=r"data\.encoder needs an item feature"):
        Catalogue(["a"], encoder=list).features()
