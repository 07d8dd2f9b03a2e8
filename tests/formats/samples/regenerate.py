"""Writes the files beside this script with the real libraries, from made-up rows.

Run it in an environment of its own:

    pip install --no-deps webdataset==1.0.2 mosaicml-streaming==0.13.0
    pip install datasets pillow zstd brotli python-snappy braceexpand
"""

import importlib.util
import shutil
import sys
from decimal import Decimal
from pathlib import Path
from unittest.mock import MagicMock

import datasets
import numpy as np
import webdataset
from PIL import Image

HERE = Path(__file__).parent


def mds_writer(folder, columns, **options):
    # The package's own start-up imports PyTorch and much else that its writer never uses.
    for name in ("streaming", "streaming.base"):
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    for name in ("torch", "torch.distributed", "torch.utils.data"):
        sys.modules.setdefault(name, MagicMock())
    from streaming.base.format.mds import MDSWriter

    shutil.rmtree(HERE / folder, ignore_errors=True)
    return MDSWriter(out=str(HERE / folder), columns=columns, **options)


def write_saved_dataset():
    train = datasets.Dataset.from_dict({"text": ["one", "two", "three"]})
    shutil.rmtree(HERE / "saved", ignore_errors=True)
    datasets.DatasetDict(train=train).save_to_disk(HERE / "saved", num_shards={"train": 2})


def write_webdataset():
    with webdataset.TarWriter(str(HERE / "webdataset.tar.gz"), mtime=0) as writer:
        writer.write({"__key__": "v1.0/a", "txt": "héllo", "cls": 3, "meta.json": {"n": 1}})
        writer.write({"__key__": "é" * 80, "bin": b"\0\xff", "txt": ""})


def write_every_encoding():
    image = Image.frombytes("RGB", (2, 1), b"abcdef")
    values = {
        "str": "héllo",
        "bytes": b"\0\xff",
        "json": {"a": [1, None]},
        "int": -(2**40),
        **{f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)},
        **{f"int{bits}": -bits for bits in (8, 16, 32, 64)},
        **{f"float{bits}": bits + 0.5 for bits in (16, 32, 64)},
        "str_int": 10**30,
        "str_float": 0.1,
        "str_decimal": Decimal("1.10"),
        "ndarray": np.array([[1.5], [2.5]], "float16"),
        "ndarray:uint8": np.full(300, 7, "uint8"),
        "ndarray:int32:2,2": np.array([[1, 2], [3, -4]], "int32"),
        "jpeg": image,
        "png": image,
        "pil": image,
        "list[pil]": [image, image],
        "list[png]": [image],
        "jpeg_array": [bytearray(b"one"), bytearray(b"three")],
        "pkl": {1, 2},
    }
    with mds_writer("encodings", {name: name for name in values}, compression="gz:6") as writer:
        writer.write(values)
    (HERE / "encodings/shard.00000.mds.gz").rename(HERE / "encodings.mds.gz")
    shutil.rmtree(HERE / "encodings")


def write_mds_folder():
    columns = {"id": "int", "text": "str"}
    with mds_writer("mds", columns, compression="zstd:7", size_limit=270) as writer:
        for number in range(5):
            writer.write({"id": number, "text": f"row {number}"})


if __name__ == "__main__":
    write_saved_dataset()
    write_webdataset()
    write_every_encoding()
    write_mds_folder()
