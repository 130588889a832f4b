"""Tiny tokenizers of each kind that people's folders hold, saved as their own libraries save them."""

import json

import sentencepiece
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

SENTENCES = [
    "The kettle is on, and the cat sat on a mat.",
    "It's 12 o'clock: Café crème!",
    "今天水很清。",
    "がんばって ガラス をみがく",
]
KINDS = (
    *("pair", "pair with settings", "whole", "prefix space", "start token", "added tokens"),
    *("end outside", "wordpiece", "cased wordpiece", "generic"),
)


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def save_tokenizer(kind, folder):
    folder.mkdir(exist_ok=True)
    if "wordpiece" in kind:
        trained = tokenizers.BertWordPieceTokenizer(lowercase=kind == "wordpiece")
        trained.train_from_iterator(SENTENCES * 2, show_progress=False)
        trained.save_model(str(folder))
        settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": kind == "wordpiece"}
        write_json(folder / "tokenizer_config.json", settings)
    elif kind == "generic":
        trained = tokenizers.SentencePieceBPETokenizer()
        trained.train_from_iterator(
            SENTENCES * 2, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
        )
        backend = tokenizers.Tokenizer.from_str(trained.to_str())
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(
            folder
        )
    else:
        save_byte_level(kind, folder)
    return folder


def save_byte_level(kind, folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>"] if kind == "end outside" else ["<s>", "<|endoftext|>"]
    trained.train_from_iterator(SENTENCES * 2, 320, special_tokens=special, show_progress=False)
    trained.save_model(str(folder))
    settings = {"tokenizer_class": "GPT2Tokenizer"}
    if kind == "pair with settings":
        settings |= {
            "add_prefix_space": True,
            "add_bos_token": True,
            "bos_token": "<s>",
            "pad_token": "<pad>",
        }
    write_json(folder / "tokenizer_config.json", settings)
    options = {
        "whole": {},
        "end outside": {},
        "prefix space": {"add_prefix_space": True},
        "start token": {"bos_token": "<|startoftext|>", "add_bos_token": True},
        "added tokens": {"eos_token": "<end>", "pad_token": "<pad>", "additional_special_tokens": ["<ask>"]},
    }
    if kind in options:
        AutoTokenizer.from_pretrained(folder, **options[kind]).save_pretrained(folder)


def save_sentencepiece(folder, **options):
    """Returns the library's own tokenizer."""
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES * 2),
            model_writer=file,
            vocab_size=360 if options.get("byte_fallback") else 100,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
