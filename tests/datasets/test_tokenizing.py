import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from mixfeed import AlreadyExists, BadData, InvalidArgument, PermissionDenied
from mixfeed_server.datasets.converting import tasks
from mixfeed_server.datasets.converting.pool import SCANNERS
from mixfeed_server.formats import Options
from tests.datasets.reading import add, contents, document_starts, read_all
from tests.support.data import write, write_jsonl

GPT2, END = "openai-community/gpt2", 50256
HELLO, WORLD = 15496, 995


@pytest.fixture
def definition():
    return json.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_text())


@pytest.fixture
def texts(data):
    return write_jsonl(data / "a.jsonl", [{"text": "Hello world"}, {"text": ""}, {"text": "Hello"}])


def test_each_document_ends_with_the_end_token(library, texts):
    dataset = add(library, texts, tokenizer=GPT2)
    assert (dataset.dtype, read_all(library, dataset)) == (
        "uint16",
        [HELLO, WORLD, END, HELLO, END],
    )
    assert document_starts(library, dataset) == [0, 3]
    for name, end in [("by text", "!"), ("by id", 0)]:
        tokens = contents(library, texts, name=name, tokenizer=GPT2, end_of_document=end)
        assert tokens == [HELLO, WORLD, 0, HELLO, 0]


def test_the_tokenizer_is_pinned_by_content(open_library, data, texts, definition, tmp_path):
    cutting = {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0}
    path = write(
        data / "t/tokenizer.json", json.dumps(definition | {"truncation": cutting}).encode()
    )
    dataset = add(open_library(), texts, tokenizer=str(path.parent))

    vocabulary = definition["model"]["vocab"]
    vocabulary["Hello"], vocabulary["Ġworld"] = WORLD, HELLO
    path.write_text(json.dumps(definition))
    with pytest.raises(AlreadyExists, match="tokenizer digest is"):
        add(open_library(), texts, tokenizer=str(path.parent))
    path.unlink()
    shutil.rmtree(tmp_path / "cache")
    assert read_all(open_library(), dataset) == [HELLO, WORLD, END, HELLO, END]


def test_an_interrupted_registration_resumes(open_library, data, monkeypatch, tmp_path):
    path = write_jsonl(data / "a.jsonl", [{"text": "Hello" + " world" * n} for n in range(1000)])
    tokenised, run = [], SCANNERS.run

    def counted(*arguments):
        for response in run(*arguments):
            if isinstance(response, tasks.Payload):
                tokenised.append(response.number)
            yield response

    def interrupt(done, total):
        if len(tokenised) >= 4:
            raise InterruptedError

    monkeypatch.setattr(SCANNERS, "run", counted)
    with pytest.raises(InterruptedError):
        open_library().add("d", [str(path)], Options(tokenizer=GPT2), progress=interrupt)
    library = open_library()
    tokens = contents(library, path, tokenizer=GPT2)
    assert tokens == [token for n in range(1000) for token in [HELLO, *[WORLD] * n, END]]
    assert len(set(tokenised)) > 4
    assert len(tokenised) <= len(set(tokenised)) + 1  # only the block in hand is done twice
    assert list((tmp_path / "cache").glob("journals/*/*")) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tokenizer": "a.json"}, InvalidArgument, "is no tokenizer.json"),
        ({"tokenizer": "missing.json"}, InvalidArgument, "matches no data file"),
        ({"tokenizer": "/etc/tokenizer.json"}, PermissionDenied, "outside the server's data roots"),
        ({"tokenizer": GPT2, "field": "body"}, BadData, "row 1 has no field 'body'"),
        ({"tokenizer": GPT2, "dtype": "int16"}, InvalidArgument, "cannot hold the tokenizer's ids"),
        ({"tokenizer": GPT2, "end_of_document": "<no>"}, InvalidArgument, "has no token '<no>'"),
        ({"tokenizer": GPT2, "end_of_document": 10**6}, InvalidArgument, "the most is 50,256"),
        ({"tokenizer": GPT2, "fields": ("text",)}, InvalidArgument, "not both"),
        ({"end_of_document": 1}, InvalidArgument, "needs tokenizer="),
    ],
)
def test_bad_options(library, data, texts, options, error, message):
    write(data / "a.json", b"{}")
    with pytest.raises(error, match=message):
        add(library, texts, **options)
