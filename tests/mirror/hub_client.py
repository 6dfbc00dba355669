"""Pulls with the stock clients, and fails if they get anything but what they would from a Hub."""

import hashlib
import sys
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors


def raises(error, *args, **options):
    try:
        hub.hf_hub_download(*args, **options)
    except error:
        return True
    return False


def mock(token):
    """Prints each file of a snapshot with its hash."""
    folder = Path(hub.snapshot_download("org/open"))
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        print(path.relative_to(folder), f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}")
    weights = (folder / "weights.bin").read_bytes()
    for repository, options in [
        ("org/open", {"repo_type": "dataset", "revision": folder.name}),
        ("org/gated", {"token": token}),
    ]:
        assert Path(hub.hf_hub_download(repository, "weights.bin", **options)).read_bytes() == weights
    [info] = hub.get_paths_info("org/open", "weights.bin")
    assert (info.size, info.xet_hash) == (len(weights), None)
    assert raises(errors.EntryNotFoundError, "org/open", "nothing")
    assert raises(errors.RevisionNotFoundError, "org/open", "config.json", revision="old")
    assert raises(errors.GatedRepoError, "org/gated", "config.json")
    assert raises(errors.RepositoryNotFoundError, "org/nothing", "config.json")


def real(name):
    from safetensors.numpy import load_file
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(name)
    assert AutoTokenizer.from_pretrained(name).tokenize("Hello world") == ["hello", "world"]
    folder = Path(hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    embeddings = load_file(folder / "model.safetensors")["embeddings.word_embeddings.weight"]
    assert embeddings.shape == (config.vocab_size, config.hidden_size)


{"mock": mock, "real": real}[sys.argv[1]](sys.argv[2])
