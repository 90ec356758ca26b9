"""Text models of a few thousand weights, with real tokenizers, made on the spot."""

import random
import string

import pyarrow as pa
import torch

from sparkdl.engine.accelerator import CPU
from sparkdl.engine.batches import make_batch
from sparkdl.engine.bundle import TaskBundle

GOOD = ["good", "great", "fine"]
BAD = ["bad", "poor", "awful"]
FILLERS = ["the", "film", "was", "a", "very", "plot", "and", "it"]
CHAT_TEMPLATE = (
    "{% for each in messages %}<{{ each.role }}>{{ each.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def reviews(count, seed=0):
    """Texts of many lengths, and whether each is "good" or "bad"."""
    draws = random.Random(seed)
    rows = []
    for _ in range(count):
        label = draws.choice(["good", "bad"])
        words = draws.choices(FILLERS, k=draws.randint(0, 8))
        words.append(draws.choice(GOOD if label == "good" else BAD))
        draws.shuffle(words)
        rows.append({"text": " ".join(words), "label": label})
    return rows


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    letters = [*string.ascii_lowercase, *(f"##{each}" for each in string.ascii_lowercase)]
    words = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *GOOD, *BAD, *FILLERS, *letters])
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        eos_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def byte_tokenizer(**options):
    """Each byte is a token. As in GPT-2's, there is no token to pad with."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({each: number for number, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", **options)


def _save(folder, kind, config, tokenizer):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_bert(folder, width=16):
    """As on the hub, it has a head for masked words and no pooler."""
    from transformers import BertConfig, BertForMaskedLM

    tokenizer = word_tokenizer()
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.2,
    )
    return _save(folder, BertForMaskedLM, config, tokenizer)


def write_gpt(folder, **tokenizer_options):
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = byte_tokenizer(**tokenizer_options)
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=32,
        n_layer=1,
        n_head=2,
        n_positions=96,
        bos_token_id=0,
        eos_token_id=0,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        initializer_range=0.3,
    )
    return _save(folder, GPT2LMHeadModel, config, tokenizer)


def write_t5(folder):
    from transformers import T5Config, T5ForConditionalGeneration

    tokenizer = word_tokenizer()
    config = T5Config(
        vocab_size=len(tokenizer),
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        dropout_rate=0,
        eos_token_id=3,
        decoder_start_token_id=0,
        initializer_factor=2.0,
    )
    return _save(folder, T5ForConditionalGeneration, config, tokenizer)


def batch_of(task, training=False, **columns):
    return make_batch(task, pa.record_batch(columns), training, seed=0)


def predict(task, module=None, **columns):
    """The task's outputs for one batch."""
    module = module or TaskBundle(task).build().eval()
    with torch.no_grad():
        return task.predict(module, CPU.upload(batch_of(task, **columns).values))
