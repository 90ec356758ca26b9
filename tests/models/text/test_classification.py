import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import safetensors.torch
import torch

from sparkdl import Trainer
from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.models.targets.labels import CLASSIFICATION, Targets
from sparkdl.models.targets.objective import Objective
from sparkdl.models.text.classification import TextClassification, TextScores
from sparkdl.models.text.loading import load_classifier, source_of, start_classifier
from sparkdl.models.text.saving import TextModel
from sparkdl.models.text.tokens import check_room
from sparkdl.storage.files import Storage
from sparkdl.storage.stages import METADATA, SavedStage, write_stage
from tests.models.text.tiny import batch_of, predict, reviews, word_tokenizer, write_bert, write_gpt
from tests.support import refusal

TARGETS = Targets(CLASSIFICATION, 2, ("bad", "good"))
TABLE = pa.Table.from_pylist(reviews(64))
TEXTS = ["good", "", "the film was very very bad", " ", "a plot " * 100]


def training_task(source, lora=None, max_length=32):
    start = start_classifier(source, TARGETS, lora, seed=0)
    return TextClassification(
        start=start, objective=Objective(targets=TARGETS), max_length=max_length
    )


def fit(source, lora=None, **params):
    """The fitted model, and the module as it was trained."""
    task = training_task(source, lora)
    module = Trainer(task, learningRate=0.02, batchSize=16, **params).fit(TABLE)
    weights = serialize_weights(module, task.fixed_weights(module))
    pretrained, adapter = task.start.after_training(weights)
    return TextModel(pretrained, TARGETS, adapter), module


def scores(pretrained, texts=TEXTS, module=None, max_length=32):
    task = TextScores(pretrained=pretrained, max_length=max_length)
    return predict(task, module, text=texts)["values"]


def write_files(folder, files):
    for name, data in files.items():
        Storage().publish(f"{folder}/{name}", data)


def save(model, folder, adapter_only):
    files, entry = model.to_files(adapter_only)
    write_stage(Storage(), folder, files | {METADATA: b"{}"}, entry, [])
    return SavedStage.open(Storage(), folder)


@pytest.fixture(scope="module")
def adapted(bert):
    return fit(bert, lora=2, epochs=15)


def test_a_batch_is_padded_to_its_longest_row_and_says_which_were_cut(bert):
    task = training_task(bert, max_length=6)
    texts = ["good", "", "a a a a", "a a a a bad"]
    batch = batch_of(task, text=texts, label=["good"] * 4).values
    assert batch["inputs"]["attention_mask"].sum(1).tolist() == [3, 2, 6, 6]
    assert batch["inputs"]["input_ids"][2].equal(batch["inputs"]["input_ids"][3])
    assert batch["truncated"].tolist() == [False, False, False, True]
    short = batch_of(task, text=["good", ""], label=["good"] * 2).values
    assert short["inputs"]["input_ids"].shape == (2, 3)


def test_null_huge_and_broken_texts_have_a_defined_result(bert):
    task = training_task(bert, max_length=6)
    data = [None, b" " * 10**7 + b"bad", b"good \xff", b"good"]
    texts = pa.array(data, pa.binary()).view(pa.string())
    batch = batch_of(task, text=texts, label=["good", "good", "good", None])
    assert batch.errors == {0: "its text is null.", 3: "its label is missing."}
    assert batch.values["inputs"]["input_ids"].tolist() == [[2, 3, 0, 0], [2, 4, 1, 3]]
    assert batch.values["truncated"].tolist() == [True, False]


def test_a_pair_is_encoded_as_the_tokenizer_does_it(bert):
    task = training_task(bert, max_length=8)
    first = ["good", "a a a a a a a a", "bad"]
    second = ["the film", "it was", ""]
    inputs = batch_of(task, text=first, pair=second, label=["good"] * 3).values["inputs"]
    tokenizer = task.start.pretrained.load_tokenizer()
    expected = tokenizer(first, second, padding=True, truncation=True, max_length=8)
    assert {name: each.tolist() for name, each in inputs.items()} == dict(expected)
    assert "Make it 5 or more" in refusal(check_room, task.start.pretrained, 4, is_pair=True)


def test_a_language_model_scores_a_text_alike_in_any_batch():
    pretrained = training_task(write_gpt("gpt", padding_side="left")).start.pretrained
    module = pretrained.build()
    alone = torch.cat([scores(pretrained, [text], module) for text in TEXTS])
    torch.testing.assert_close(scores(pretrained, module=module), alone)
    assert len(alone.unique(dim=0)) == len(TEXTS)


def test_a_fit_counts_the_texts_that_it_cuts_once(bert, caplog):
    rows = reviews(40)
    too_long = [len(row["text"].split()) > 6 for row in rows]
    table = pa.Table.from_pylist(rows).append_column("held", [[True] * 10 + [False] * 30])
    Trainer(training_task(bert, max_length=8), epochs=2, validationIndicatorCol="held").fit(table)
    counts = [each.partition(",")[0] for each in caplog.messages if "truncated" in each]
    assert counts == [
        f"Warning: truncated the text in {sum(too_long[10:])} of 30 training rows",
        f"Warning: truncated the text in {sum(too_long[:10])} of 10 validation rows",
    ]


def test_lora_learns_and_is_merged_into_a_plain_module(adapted):
    model, trained = adapted
    guesses = scores(model.pretrained, TABLE["text"].to_pylist()).argmax(1)
    assert (guesses == TARGETS.encode(TABLE["label"].combine_chunks())).float().mean() > 0.9
    merged = scores(model.pretrained)
    torch.testing.assert_close(merged, scores(model.pretrained, module=trained), atol=1e-4, rtol=0)
    assert not any("lora" in name for name in model.pretrained.build().state_dict())


def test_under_lora_a_checkpoint_has_only_what_learns_and_resumes_to_the_same_bits(bert, caplog):
    whole, _ = fit(bert, lora=2, epochs=3)
    fit(bert, lora=2, epochs=3, checkpointDir="kept", callbacks=[lambda row: True])
    (path,) = Path("kept").glob("*/iteration-4/weights.safetensors")
    kept = safetensors.torch.load_file(path)
    assert all("lora_" in name or "modules_to_save" in name for name in kept)
    assert {name.split(".")[0] for name in kept} == {"bert", "classifier"}
    resumed, _ = fit(bert, lora=2, epochs=3, checkpointDir="kept")
    assert "Resuming from the checkpoint" in caplog.text
    assert resumed.pretrained.files == whole.pretrained.files


def test_a_stage_of_the_adapter_alone_loads_from_its_base_model_only():
    base = write_bert(Path("base").absolute())
    model, _ = fit(base, lora=2)
    saved = save(model, "stage", adapter_only=True)
    assert "pretrained/model.safetensors" not in saved.files
    assert scores(TextModel.load(saved).pretrained).equal(scores(model.pretrained))

    weights = safetensors.torch.load_file("base/model.safetensors")
    weights["bert.embeddings.LayerNorm.bias"] += 1
    safetensors.torch.save_file(weights, "base/model.safetensors", {"format": "pt"})
    assert "no longer has the weights that it was trained on" in refusal(TextModel.load, saved)
    shutil.rmtree("base")
    whole = TextModel.load(save(model, "whole", adapter_only=False))
    assert scores(whole.pretrained).equal(scores(model.pretrained))
    assert whole.adapter.weights == model.adapter.weights


@pytest.mark.parametrize("adapter_only", [False, True])
def test_transformers_and_peft_load_what_goes_out(adapted, adapter_only):
    import peft
    import transformers

    model, _ = adapted
    write_files("out", model.pretrained_files(7, adapter_only))
    assert Path("out/model.safetensors").exists() != adapter_only
    subfolder = "config" if adapter_only else ""
    config = transformers.AutoConfig.from_pretrained("out", subfolder=subfolder)
    module = transformers.AutoModelForSequenceClassification.from_pretrained("out", config=config)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    inputs = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = scores(model.pretrained, max_length=7)
    torch.testing.assert_close(module(**inputs).logits, expected, atol=1e-4, rtol=0)
    assert module.config.id2label == {0: "bad", 1: "good"}
    if adapter_only:
        module = peft.AutoPeftModelForSequenceClassification.from_pretrained("out")
        torch.testing.assert_close(module(**inputs).logits, expected, atol=1e-4, rtol=0)


def test_a_trained_classifier_comes_back_with_its_labels(adapted, bert):
    model, _ = adapted
    write_files("out", model.pretrained_files(32, adapter_only=False))
    pretrained, targets = load_classifier(source_of("hf:out"))
    assert targets == TARGETS
    assert scores(pretrained).equal(scores(model.pretrained))
    assert "is not a trained classifier" in refusal(load_classifier, bert)
    three = start_classifier("out", Targets(CLASSIFICATION, 3), None, seed=0).pretrained
    assert scores(three).shape == (len(TEXTS), 3)
    assert three.config["id2label"] == {"0": "0", "1": "1", "2": "2"}


def test_what_cannot_be_loaded_is_explained(bert):
    assert 'Write "hf:bert-base"' in refusal(source_of, "bert-base")
    assert "takes at most 32 tokens" in refusal(training_task(bert).start.pretrained.max_length, 33)
    shutil.copytree(bert, "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert '"bare"' in refusal(training_task, "bare")
    shutil.copytree(bert, "cut")
    Path("cut/model.safetensors").write_bytes(b"version https://git-lfs")
    assert 'cannot load the text model "cut"' in refusal(training_task, "cut")


def test_sparkdls_own_folders_are_told_apart(adapted):
    model, _ = adapted
    save(model, "stage", adapter_only=False)
    write_files("adapter", model.pretrained_files(32, adapter_only=True))
    write_files("out", model.pretrained_files(32, adapter_only=False))
    assert "is a saved stage" in refusal(load_classifier, "stage")
    assert "holds only a LoRA adapter" in refusal(load_classifier, "adapter")
    assert 'model="hf:FOLDER"' in refusal(SavedStage.open, Storage(), "out")


def test_weights_that_do_not_load_are_not_taken_for_a_head(bert):
    shutil.copytree(bert, "wrapped")
    weights = safetensors.torch.load_file("wrapped/model.safetensors")
    renamed = {f"module.{name}": each for name, each in weights.items()}
    safetensors.torch.save_file(renamed, "wrapped/model.safetensors", {"format": "pt"})
    assert "has no weights for bert.embeddings" in refusal(training_task, "wrapped")


def test_a_trained_head_is_put_in_the_order_of_the_labels(adapted, caplog):
    model, _ = adapted
    write_files("out", model.pretrained_files(32, adapter_only=False))
    swapped = start_classifier("out", Targets(CLASSIFICATION, 2, ("GOOD", "bad")), None, seed=0)
    torch.testing.assert_close(scores(swapped.pretrained), scores(model.pretrained).flip(1))
    start_classifier("out", Targets(CLASSIFICATION, 2, ("no", "yes")), None, seed=0)
    assert "trained for bad, good, and now starts as the head for no, yes" in caplog.text


def test_layers_that_a_lora_config_trains_whole_may_hold_the_head(bert):
    from peft import LoraConfig

    lora = LoraConfig(r=2, target_modules=["query"], modules_to_save=["LayerNorm", "pooler"])
    model, trained = fit(bert, lora)
    loaded = TextModel.load(save(model, "stage", adapter_only=True)).pretrained
    torch.testing.assert_close(scores(loaded), scores(loaded, module=trained), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_robertas_limit_leaves_out_the_positions_before_its_padding():
    from transformers import RobertaConfig, RobertaModel

    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    config = RobertaConfig(vocab_size=80, max_position_embeddings=32, pad_token_id=0, **sizes)
    RobertaModel(config).save_pretrained("roberta")
    word_tokenizer().save_pretrained("roberta")
    pretrained = training_task("roberta").start.pretrained
    assert pretrained.usual_length == 31
    assert scores(pretrained, max_length=31).isfinite().all()


@pytest.mark.slow
def test_an_end_token_in_a_text_does_not_fail_its_batch(t5):
    pretrained = training_task(t5).start.pretrained
    first, second = scores(pretrained, ["good [SEP] film", "good film"])
    torch.testing.assert_close(first, second)
