"""The files behind the stored examples. Their bytes must never change."""

import json

import numpy as np

from tests.support.data import rows, write, write_jsonl, write_megatron

TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"end": 0, "a": 1, "b": 2, "?": 3}, "unk_token": "?"},
}


def write_files(data):
    for number in range(5):
        write_jsonl(data / f"web/{number}.jsonl", rows(f"web{number}", 9))
        lines = (f"{number},{row}{'x' * 9000}\n" for row in range(11))
        write(data / f"table/{number}.csv", ("file,row\n" + "".join(lines)).encode())
    write_megatron(data / "megatron", np.split(np.arange(90), [4, 30, 31]))
    write(data / "text.txt", b"a b b\nb c a a\n" * 9)
    write(data / "tokenizer.json", json.dumps(TOKENIZER).encode())
