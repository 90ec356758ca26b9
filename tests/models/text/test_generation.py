import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch

from sparkdl import Trainer
from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.models.text.generation import CompletionTraining, Generation
from sparkdl.models.text.loading import load_generator, start_generator
from tests.engine.test_strategies import train
from tests.models.text.tiny import batch_of, predict
from tests.support import refusal

PROMPTS = ["a", "the film was very good and it was", "it was", "poor plot"]
#: The completions differ so much in length that a mean over rows would be far off.
PAIRS = pa.table(
    {
        "text": ["a", "the film was very good", "it", "plot", "very", "and it"],
        "label": ["the film was very very good", "", "a", "bad and poor and awful", "it", "fine"],
    }
)
ONE_STEP = {"optimizer": "sgd", "learningRate": 0.1, "schedule": "constant"}


def training_task(source, max_length=96, lora=None):
    return CompletionTraining(start=start_generator(source, lora, seed=0), max_length=max_length)


def generate(pretrained, prompts, max_length=96, new_tokens=8):
    task = Generation(pretrained=pretrained, max_length=max_length, max_new_tokens=new_tokens)
    return predict(task, text=prompts)["generated"]


def parts_of(task, prompt, completion):
    """The text that the model is given, the part of it that counts, and whether it was cut."""
    batch = batch_of(task, training=True, text=[prompt], label=[completion]).values
    tokenizer = task.start.pretrained.load_tokenizer()
    ids = batch["inputs"]["input_ids"][0]
    labels = batch["inputs"]["labels"][0]
    return tokenizer.decode(ids), tokenizer.decode(labels[labels >= 0]), batch["truncated"].item()


def by_transformers(folder, prompt):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    module = getattr(transformers, kind).from_pretrained(folder)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    (output,) = module.generate(ids, max_new_tokens=8, do_sample=False)
    start = 0 if config.is_encoder_decoder else ids.shape[1]
    return tokenizer.decode(output[start:], skip_special_tokens=True)


def after_one_step_by_hand(task):
    """Every completion token counts the same, and no token of a prompt counts."""
    module = task.model()
    tokenizer = task.start.pretrained.load_tokenizer()
    losses = []
    for row in PAIRS.to_pylist():
        prompt = tokenizer(row["text"]).input_ids
        completion = [*tokenizer(row["label"]).input_ids, tokenizer.eos_token_id]
        logits = module(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        targets = torch.tensor(completion)
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    loss = torch.cat(losses).mean()
    loss.backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    return module, loss.item()


@pytest.mark.parametrize("name", ["gpt", "chat", "t5"])
def test_it_gives_transformers_own_greedy_text_in_any_batch(name, request):
    folder = request.getfixturevalue(name)
    expected = [by_transformers(folder, prompt) for prompt in PROMPTS]
    assert len(set(expected)) > 1
    assert generate(load_generator(folder), PROMPTS) == expected


@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 1.5, "do_sample": True}, {"no_repeat_ngram_size": 2}],
    ids=["penalty", "ngrams"],
)
def test_padding_does_not_reach_the_models_rules_for_repetition(gpt, settings):
    shutil.copytree(gpt, "ruled")
    path = Path("ruled/generation_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    expected = [by_transformers("ruled", prompt) for prompt in PROMPTS]
    assert expected != generate(load_generator(gpt), PROMPTS)
    assert generate(load_generator("ruled"), PROMPTS) == expected


def test_a_repetition_penalty_does_not_fall_on_the_token_that_pads(gpt):
    plain = load_generator(gpt)
    tokenizer = plain.load_tokenizer()
    likeliest = plain.build()(**tokenizer("a", return_tensors="pt")).logits[0, -1].argmax()
    shutil.copytree(gpt, "ruled")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(likeliest.item())
    tokenizer.save_pretrained("ruled")
    ruled = load_generator("ruled").with_settings("generation_config.json", repetition_penalty=50.0)
    assert generate(ruled, ["a", "the film"])[0] == generate(ruled, ["a"])[0]


def test_settings_for_other_ways_of_decoding_do_not_apply(gpt):
    plain = load_generator(gpt)
    settings = {"penalty_alpha": 0.6, "top_k": 4, "stop_strings": ["a"], "num_beams": 3}
    other = plain.with_settings("generation_config.json", **settings)
    assert generate(other, PROMPTS) == generate(plain, PROMPTS)


def test_a_fit_makes_the_model_stop_at_the_token_that_it_is_taught(gpt):
    shutil.copytree(gpt, "other")
    Path("other/generation_config.json").write_text('{"eos_token_id": 7}')
    settings = training_task("other").start.pretrained.read_json("generation_config.json")
    assert settings["eos_token_id"] == [7, 0]


def test_empty_long_and_null_prompts(gpt):
    pretrained = load_generator(gpt)
    long = "the film was good " * 1000
    empty, cut = generate(pretrained, ["", long])
    assert [empty, cut] == [by_transformers(gpt, "<end>"), by_transformers(gpt, long[-88:])]
    task = Generation(pretrained=pretrained, max_length=96, max_new_tokens=8)
    batch = batch_of(task, text=["a", None, long])
    assert batch.errors == {1: "its prompt is null."}
    assert batch.values["truncated"].tolist() == [False, True]
    assert "takes only 96 tokens in all" in refusal(generate, pretrained, ["a"], new_tokens=96)


def test_the_loss_covers_the_completion_and_its_end(gpt, chat):
    assert parts_of(training_task(gpt), "Q:", "yes") == ("Q:yes<end>", "yes<end>", False)
    task = training_task(chat)
    whole, counted, _ = parts_of(task, "Q", "yes")
    assert (whole, counted) == ("<user>Q<end>\n<assistant>yes<end>", "yes<end>")
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    assert parts_of(task, messages, "yes")[:2] == (f"<system>S<end>\n{whole}", counted)


def test_a_long_row_keeps_the_prompts_end_and_the_completions_start(gpt, chat):
    task = training_task(gpt, max_length=8)
    assert parts_of(task, "0123456789", "a") == ("456789a<end>", "a<end>", True)
    assert parts_of(task, "0", "abcdefghij") == ("0abcdefg", "abcdefg", True)
    assert parts_of(task, "0123456789", "abcdefghij") == ("6789abcd", "abcd", True)
    whole, _, _ = parts_of(training_task(chat, max_length=24), "0123456789", "a")
    assert whole == "<user>789<end>\n<assistant>a<end>"
    turns = [("system", "S"), ("user", "old"), ("assistant", "turn"), ("user", "0123456789")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert parts_of(training_task(chat, max_length=35), messages, "a")[0] == (
        f"<system>S<end>\n{whole}"
    )
    assert parts_of(training_task(chat, max_length=17), messages, "a")[0] == whole[7:]


def test_accumulated_batches_and_the_validation_count_by_their_tokens(gpt):
    task = training_task(gpt)
    expected, loss = after_one_step_by_hand(task)
    module = Trainer(task, batchSize=2, accumulate=3, **ONE_STEP).fit(PAIRS)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())

    table = pa.concat_tables([PAIRS, PAIRS]).append_column("held", [[True] * 6 + [False] * 6])
    trainer = Trainer(task, batchSize=2, learningRate=0, validationIndicatorCol="held")
    trainer.fit(table)
    assert trainer.history[-1]["validation"]["loss"] == pytest.approx([loss])


@pytest.mark.slow
def test_trainers_count_by_their_tokens_and_exchange_only_the_adapter(gpt, ranks):
    task = training_task(gpt)
    run = train(ranks, task, PAIRS, sizes=(4, 2, 0), batchSize=2, accumulate=2, **ONE_STEP)
    expected, _ = after_one_step_by_hand(task)
    torch.testing.assert_close(run.module.state_dict(), expected.state_dict())

    adapted = train(ranks, training_task(gpt, lora=1), PAIRS, sizes=(4, 2, 0), **ONE_STEP)
    trained = sum(each.nbytes for each in adapted.module.parameters() if each.requires_grad)
    assert trained < adapted.trainers[0]["bytesSent"] < 1.5 * trained
    assert run.trainers[0]["bytesSent"] > 20 * trained


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat", "t5"])
def test_a_fit_learns_its_completions_and_where_to_stop(name, request):
    task = training_task(request.getfixturevalue(name))
    table = pa.table({"text": ["good", "a bad plot"], "label": ["fine", "very poor"]})
    module = Trainer(task, epochs=120, learningRate=0.02).fit(table)
    pretrained, _ = task.start.after_training(serialize_weights(module))
    assert generate(pretrained, ["good", "a bad plot"], new_tokens=20) == ["fine", "very poor"]


def test_an_encoder_is_refused(bert):
    assert "is an encoder, which cannot write text" in refusal(load_generator, bert)
