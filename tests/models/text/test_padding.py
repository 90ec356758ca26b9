import pyarrow as pa
import pytest
import torch

from sparkdl.data.padding import rounded_lengths
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.inference import bfloat16, prepare_for_inference
from sparkdl.models.text import padding
from sparkdl.models.text.embedding import TextEmbedding
from sparkdl.models.text.generation import Generation
from sparkdl.models.text.loading import load_encoder, load_generator
from sparkdl.models.text.padding import length_groups, takes_several_passes
from tests.engine.test_strategies import train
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


def test_a_batch_stays_whole_on_another_device_when_compiled_and_for_some_models(bert):
    pretrained = load_encoder(bert, None)
    model = torch.nn.Identity()
    inputs = inputs_of([200, 10])
    assert takes_several_passes(pretrained, model, inputs)
    on_meta = {"attention_mask": inputs["attention_mask"].to("meta")}
    assert not takes_several_passes(pretrained, model, on_meta)
    assert not torch.compile(takes_several_passes, backend="eager")(pretrained, model, inputs)
    for settings in ({"model_type": "canine"}, {"output_router_logits": True}):
        other = pretrained.with_settings("config.json", **settings)
        assert not takes_several_passes(other, model, inputs)


@pytest.mark.parametrize("kind", ["embedding", "classes", "completions", "generation"])
def test_xla_gives_no_more_padding_to_a_model_that_reads_it(kind, bert, gpt, t5, monkeypatch):
    tasks = {
        "embedding": lambda: TextEmbedding(pretrained=load_encoder(bert, None), max_length=32),
        "classes": lambda: test_classification.training_task(bert),
        "completions": lambda: test_generation.training_task(gpt),
        "generation": lambda: Generation(
            pretrained=load_generator(t5), max_length=32, max_new_tokens=4
        ),
    }
    task = tasks[kind]()

    def shapes(is_rounding):
        with rounded_lengths(is_rounding):
            batch = batch_of(task, training=True, text=["very " * 8, "it"], label=["good", "bad"])
        return {name: values.shape for name, values in batch.values["inputs"].items()}

    assert shapes(True) != shapes(False)
    monkeypatch.setattr(padding, "_NEED_PADDING", {"bert", "gpt2", "t5"})
    assert shapes(True) == shapes(False)


@pytest.mark.slow
def test_sharded_trainers_with_texts_of_other_lengths_stay_in_step(gpt, ranks):
    task = test_generation.training_task(gpt)
    texts = ["a", "the film was very good " * 3, "it", "so", "a", "b"]
    table = pa.table({"text": texts, "label": ["fine"] * 6})
    settings = {"sizes": (3, 3, 0), "batchSize": 3, **test_generation.ONE_STEP}
    whole = train(ranks, task, table, **settings)
    sharded = train(ranks, task, table, sharding="full", **settings)
    torch.testing.assert_close(sharded.module.state_dict(), whole.module.state_dict())


def test_bfloat16_copies_no_more_weights_than_its_limit(monkeypatch):
    monkeypatch.setattr(bfloat16, "MOST_PRIVATE_BYTES", 450)
    model = torch.nn.Sequential(*(torch.nn.Linear(10, 10) for _ in range(3)))
    bfloat16.keep_weights_in_bfloat16(model)
    assert [each.weight.dtype for each in model] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert all(each.bias.dtype == torch.float32 for each in model)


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
        for name, layer in model.named_modules():
            # T5's head is tied to its embedding.
            if isinstance(layer, torch.nn.Linear) and name != "lm_head":
                assert layer.weight.dtype == torch.bfloat16
            if isinstance(layer, torch.nn.Embedding):
                assert layer.weight.dtype == torch.float32
