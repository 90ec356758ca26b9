import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sparkdl.models.text.embedding import TextEmbedding, embedding_width
from sparkdl.models.text.loading import load_encoder, load_generator
from sparkdl.models.text.saving import TextModel
from sparkdl.models.text.sentence_files import POOLING_FLAGS
from tests.models.text.test_classification import write_files
from tests.models.text.tiny import predict
from tests.support import refusal

TEXTS = ["good", "", "The film was very BAD", "a plot " * 100]


def embed(pretrained, texts=TEXTS):
    task = TextEmbedding(pretrained=pretrained, max_length=pretrained.usual_length)
    return predict(task, text=texts)["values"]


def assert_equals_sentence_transformers(pretrained, folder):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(folder, device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(embed(pretrained), expected, atol=1e-5, rtol=0)
    assert embedding_width(pretrained) == expected.shape[1]


def edit(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


def write_sentence_model(bert, pooling):
    """With files as older releases of sentence-transformers wrote them."""
    model = TextModel(load_encoder(bert, pooling))
    write_files("model", model.pretrained_files(12, adapter_only=False))


def test_a_plain_model_gives_the_mean_of_its_real_tokens_and_says_so(bert, caplog):
    pretrained = load_encoder(bert, None)
    assert 'so pooling is "mean"' in caplog.text
    tokenizer = pretrained.load_tokenizer()
    module = pretrained.build()
    for text, found in zip(TEXTS, embed(pretrained), strict=True):
        tokens = module(**tokenizer(text, truncation=True, max_length=32, return_tensors="pt"))[0]
        torch.testing.assert_close(found, tokens[0].mean(0))


def test_steps_and_settings_that_would_change_the_result_are_refused(bert):
    write_sentence_model(bert, "mean")
    steps = json.loads(Path("model/modules.json").read_text())
    Path("model/modules.json").write_text(json.dumps([*steps, {"type": "own.Step", "path": "2"}]))
    assert "the steps Transformer, Pooling, own.Step" in refusal(load_encoder, "model", None)
    Path("model/modules.json").write_text(json.dumps(steps))
    edit("model/sentence_bert_config.json", transformer_task="fill-mask")
    assert "the setting transformer_task" in refusal(load_encoder, "model", None)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", POOLING_FLAGS)
@pytest.mark.parametrize("include_prompt", [True, False])
def test_each_pooling_equals_that_of_sentence_transformers(bert, pooling, include_prompt):
    write_sentence_model(bert, pooling)
    edit("model/1_Pooling/config.json", include_prompt=include_prompt)
    edit("model/sentence_bert_config.json", do_lower_case=True)
    settings = {"prompts": {"query": "It was "}, "default_prompt_name": "query"}
    Path("model/config_sentence_transformers.json").write_text(json.dumps(settings))
    assert_equals_sentence_transformers(load_encoder("model", None), "model")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "t5", "gpt"])
@pytest.mark.parametrize("safe", [True, False])
def test_further_steps_are_followed_and_go_out_again(name, safe, request):
    from sentence_transformers.sentence_transformer import SentenceTransformer, modules

    transformer = modules.Transformer(request.getfixturevalue(name), max_seq_length=10)
    transformer.tokenizer.pad_token = transformer.tokenizer.pad_token or "<end>"
    width = transformer.get_embedding_dimension()
    steps = [
        transformer,
        modules.Pooling(width, ("mean", "cls")),
        modules.Dense(2 * width, 6),
        modules.Dropout(),
        modules.LayerNorm(6),
        modules.Normalize(),
    ]
    settings = {"prompts": {"query": "a "}, "default_prompt_name": "query", "truncate_dim": 5}
    SentenceTransformer(modules=steps, **settings).save(
        "model", create_model_card=False, safe_serialization=safe
    )
    pretrained = load_encoder("model", None)
    assert_equals_sentence_transformers(pretrained, "model")
    write_files("out", TextModel(pretrained).pretrained_files(10, adapter_only=False))
    assert_equals_sentence_transformers(pretrained, "out")


def test_building_in_several_threads_leaves_transformers_whole(gpt):
    pretrained = load_generator(gpt)
    with ThreadPoolExecutor(4) as threads:
        modules = list(threads.map(lambda _: pretrained.build(), range(8)))
    for module in [*modules, pretrained.build()]:
        assert module.lm_head.weight is module.transformer.wte.weight
