import huggingface_hub
import pytest

from tfpipe.plumbing import hub


def test_a_cached_file_is_found_without_the_network(monkeypatch):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    hub.need_file(model, hub.CONFIG)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("It asked."))
    assert hub.find_any(model, ("no-such-file", hub.CONFIG))


def test_a_folder_has_only_its_own_files(tmp_path):
    (tmp_path / "vocab.txt").touch()
    assert hub.find_any(str(tmp_path), ("tokenizer.json", "vocab.txt"))
    assert not hub.find_any(str(tmp_path), ("tokenizer.json",))
