import pytest
import torch

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.inference import prepare_for_inference
from sparkdl.models.text import padding
from sparkdl.models.text.embedding import TextEmbedding
from sparkdl.models.text.generation import Generation
from sparkdl.models.text.loading import load_encoder, load_generator
from sparkdl.models.text.padding import length_groups, outputs_by_length
from tests.models.text import test_classification, test_generation
from tests.models.text.tiny import batch_of

TEXTS = ["good", "a plot " * 12, "", "very " * 9, "the film was bad " * 6, "it", "bad"]
LABELS = ["good", "bad", "bad", "good", "bad", "good", "good"]


def inputs_of(lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"attention_mask": mask.long()}


def shapes_given_to(model):
    shapes = []
    model.register_forward_pre_hook(
        lambda _, args, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True
    )
    return shapes


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([5], [[0]]),
        ([10, 12, 9], [[2, 0, 1]]),
        ([200, 10, 100, 12, 190], [[1, 3], [2], [4, 0]]),
        ([1000] * 4, [[0, 1], [2, 3]]),
        ([5000, 5000], [[0], [1]]),
    ],
)
def test_a_batch_is_cut_where_that_saves_more_than_a_pass_costs(lengths, expected):
    assert [rows.tolist() for rows in length_groups(inputs_of(lengths))] == expected


@pytest.mark.parametrize("kind", ["bert", "gpt", "completions"])
def test_the_loss_and_its_gradients_are_those_of_one_pass(kind, request, monkeypatch):
    if kind == "completions":
        task = test_generation.training_task(request.getfixturevalue("gpt"))
        labels = TEXTS[::-1]
    else:
        task = test_classification.training_task(request.getfixturevalue(kind))
        labels = LABELS
    model = task.model().eval()
    shapes = shapes_given_to(model)
    batch = batch_of(task, training=True, text=TEXTS, label=labels).values
    results = []
    for cost in (10**9, 4):
        monkeypatch.setattr(padding, "_PASS_COST", cost)
        result = task.loss(model, batch)
        loss = result["loss"] if isinstance(result, dict) else result
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    whole, *passes = shapes
    assert whole == batch["inputs"]["input_ids"].shape
    assert sum(shape.numel() for shape in passes) < 0.8 * whole.numel()
    torch.testing.assert_close(*results)


def test_each_embedding_is_that_of_its_text_alone(bert, monkeypatch):
    monkeypatch.setattr(padding, "_PASS_COST", 4)
    task = TextEmbedding(pretrained=load_encoder(bert, None), max_length=32)
    model = task.model()
    shapes = shapes_given_to(model)
    together = task.predict(model, batch_of(task, text=TEXTS).values)["values"]
    assert len(shapes) > 1
    alone = [task.predict(model, batch_of(task, text=[text]).values)["values"] for text in TEXTS]
    torch.testing.assert_close(together, torch.cat(alone))


def test_another_device_than_the_cpu_gets_the_batch_whole():
    inputs = {"attention_mask": inputs_of([200, 10])["attention_mask"].to("meta")}
    outputs = outputs_by_length(torch.nn.Identity(), inputs, lambda each: each["attention_mask"])
    assert outputs.shape == (2, 200)


def test_weights_in_bfloat16_give_what_autocast_gives(bert, t5):
    accelerator = Accelerator.of("cpu", "bf16")
    embedding = TextEmbedding(pretrained=load_encoder(bert, None), max_length=32)
    generation = Generation(pretrained=load_generator(t5), max_length=32, max_new_tokens=4)
    for task, output in ((embedding, "values"), (generation, "generated")):
        model = task.model()
        batch = batch_of(task, text=TEXTS).values
        with accelerator.autocast(), torch.no_grad():
            expected = task.predict(model, batch)[output]
            prepare_for_inference(task, model, accelerator)
            found = task.predict(model, batch)[output]
        assert found == expected if output == "generated" else found.equal(expected)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                assert layer.weight.dtype == torch.bfloat16
            if isinstance(layer, torch.nn.Embedding):
                assert layer.weight.dtype == torch.float32
