"""Which pretrained model suits the data and this machine, and how many tokens it should read."""

import re

import numpy as np
import pyarrow as pa

from tfpipe.plumbing import accelerators, ragged
from tfpipe.tokenizer import bundle
from tfpipe.tokenizer.encoder import Encoder

# For a CPU, and for an accelerator.
_ENGLISH = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
_MULTILINGUAL = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "FacebookAI/xlm-roberta-base",
)
_PICTURES = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
_MOST_TOKENS = (256, 512)

# Common in English, and no words of its neighbours.
_ENGLISH_WORDS = re.compile(
    r"(?i)\b(the|and|that|this|with|you|your|it|its|not|are|have|from|what|they|but|be|my|for|"
    r"of|to|is|at|by|she|his|would|how|if|there|just|about|been|were|can|don't|i'm)\b"
)
_TEXTS_TRIED = 2000
_FOREIGN_SHARE = 0.05
_KEPT_WHOLE_PERCENT = 95


def _has_accelerator() -> bool:
    return accelerators.find().kind != "CPU"


def picture_model() -> str:
    return _PICTURES[_has_accelerator()]


def text_model(*samples: list[str]) -> tuple[str, str]:
    """Its name, and why. Each sample is one split's texts."""
    if all(map(is_english, samples)):
        return _ENGLISH[_has_accelerator()], "English"
    return _MULTILINGUAL[_has_accelerator()], "not all English"


def is_english(texts: list[str]) -> bool:
    """In doubt it is not, since a multilingual model reads English too."""
    texts = _thinned(texts)
    words = np.array([len(text.split()) for text in texts])
    known = np.array([len(_ENGLISH_WORDS.findall(text)) for text in texts])
    letters = (re.findall(r"[^\W\d_]", text[:300]) for text in texts)
    other_script = np.array(
        [5 * sum(not c.isascii() for c in each) > len(each) for each in letters]
    )
    is_foreign = other_script | ((words >= 12) & (known * 25 < words))
    return bool(is_foreign.mean() < _FOREIGN_SHARE and known.sum() * 10 > words.sum())


def max_length(tokenizer: str, columns: list[list[str]]) -> tuple[int, float]:
    """A length that keeps nearly all rows whole, within reason, and the share that it does."""
    files = bundle.resolve(tokenizer)
    most = min(bundle.facts_of(files)["max_length"], _MOST_TOKENS[_has_accelerator()])
    texts = [pa.array(_thinned(each), pa.large_string()) for each in columns]
    lengths = ragged.lengths_of(Encoder(files)(texts, most + 1, "head").ids)
    # Buckets make room cheap, so there is some to spare for longer texts at prediction.
    chosen = min(most, max(64, -(-int(np.percentile(lengths, _KEPT_WHOLE_PERCENT)) // 32) * 32 * 2))
    return chosen, float(np.mean(lengths <= chosen))


def _thinned(texts: list[str]) -> list[str]:
    return texts[:: 1 + len(texts) // _TEXTS_TRIED]
