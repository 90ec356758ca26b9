import onnxruntime
import pytest
import safetensors.torch
import torch

from sparkdl.cli.main import main
from sparkdl.models.exporting import differs
from sparkdl.models.text.exporting import export_text_model
from sparkdl.models.text.loading import load_encoder, load_generator
from sparkdl.models.text.saving import TextModel
from sparkdl.storage.files import Storage
from sparkdl.storage.stages import SavedStage
from tests.models.text.test_classification import TEXTS, scores
from tests.models.text.test_embedding import embed
from tests.support import FIXTURES, refusal

STAGE = str(FIXTURES / "version_3_text.stage")


def saved_model():
    return TextModel.load(SavedStage.open(Storage(), STAGE))


def tokenized(pretrained, texts):
    tokenizer = pretrained.load_tokenizer()
    return tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")


def run_onnx(model, inputs):
    session = onnxruntime.InferenceSession(model)
    assert [each.shape for each in session.get_inputs()] == [["batch", "length"]] * len(inputs)
    (output,) = session.run(None, {name: each.numpy() for name, each in inputs.items()})
    return torch.from_numpy(output)


def test_a_text_stage_of_version_3_opens_whole():
    model = saved_model()
    assert model.targets.names == ("bad", "good")
    assert model.adapter.config["r"] == 2
    found = scores(model.pretrained, ["good", "the film was bad"]).flatten().tolist()
    assert found == pytest.approx([-1.30663, 2.53606, 0.34422, -1.64451], abs=1e-4)


def test_an_export_that_gives_nan_differs():
    with_nan = torch.tensor([torch.nan, 1])
    assert differs(torch.ones(2), with_nan)
    assert not differs(with_nan, with_nan)


def test_the_weights_are_exported_and_flags_for_nets_are_refused(capsys):
    assert main(["export", "-model", STAGE, "-output", "w.safetensors"]) == 0
    expected = saved_model().pretrained.build().state_dict()
    torch.testing.assert_close(safetensors.torch.load_file("w.safetensors"), dict(expected))
    assert main(["export", "-model", STAGE, "-output", "m.onnx", "-blobs", "a"]) != 0
    assert "Remove -blobs" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("texts", [TEXTS, ["good"]])
def test_an_exported_classifier_takes_any_batch(texts):
    pretrained = saved_model().pretrained
    inputs = tokenized(pretrained, texts)
    expected = scores(pretrained, texts)
    assert main(["export", "-model", STAGE, "-output", "m.onnx"]) == 0
    torch.testing.assert_close(run_onnx("m.onnx", inputs), expected, atol=1e-4, rtol=0)
    assert main(["export", "-model", STAGE, "-output", "m.pt2"]) == 0
    program = torch.export.load("m.pt2").module()
    found = program(inputs.input_ids, inputs.attention_mask, inputs.token_type_ids)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_featurizer_is_exported_with_its_pooling_and_a_generator_as_one_step(bert, gpt, t5):
    encoder = load_encoder(bert, "weightedmean")
    found = run_onnx(export_text_model(encoder, "onnx"), tokenized(encoder, TEXTS))
    torch.testing.assert_close(found, embed(encoder, TEXTS), atol=1e-4, rtol=0)

    generator = load_generator(gpt)
    inputs = tokenized(generator, ["the film"])
    found = run_onnx(export_text_model(generator, "onnx"), inputs)
    torch.testing.assert_close(found, generator.build()(**inputs).logits, atol=1e-4, rtol=0)
    assert "savePretrained" in refusal(export_text_model, load_generator(t5), "onnx")
