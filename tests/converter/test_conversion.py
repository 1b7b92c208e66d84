import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import support
import yaml

import tfpipe
from tfpipe import UserError
from tfpipe.converter import job as jobs
from tfpipe.converter import workspace
from tfpipe.plumbing import storage

FEATURES = {"id": "string", "text": support.CHARACTERS, "toxic": "label"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A conversion of many tasks: its arguments, less the output, and what it writes."""
    folder = tmp_path_factory.mktemp("job")
    for number in range(40):
        support.review_table(300, number).to_csv(folder / f"part-{number:02d}.csv", index=False)
    spec = {"splits": {"train": "part-*.csv"}, "holdout": {"validation": 0.1}, "features": FEATURES}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    tfpipe.shard(folder / "spec.yaml", folder / "whole", shard_size="40kB", workers=1)
    arguments = ["shard", str(folder / "spec.yaml"), "--shard-size", "40kB", "-o"]
    return arguments, support.contents(folder / "whole")


def test_a_sorted_source_is_shuffled_across_shards(tmp_path):
    frame = support.review_table(4000, 0).sort_values("toxic")
    manifest = support.convert(tmp_path, frame, FEATURES, shard_size="100kB", compression="gzip")
    shards = manifest.splits["train"].shards
    assert [file.path for file in shards] == [
        f"train-{n:05d}-of-00005.tfrecord.gz" for n in range(5)
    ]
    for file in shards:
        alone = tmp_path / file.path.split("-")[1]
        alone.mkdir()
        shutil.copy(tmp_path / "shards" / file.path, alone)
        assert np.mean([row["toxic"] for row in support.stored_rows(alone)]) == pytest.approx(
            0.2, abs=0.05
        )
    assert [row["id"][0].decode() for row in support.stored_rows(tmp_path / "shards")] == list(
        frame.id
    )


def test_differing_sources_make_one_split(tmp_path):
    (tmp_path / "a.csv").write_text("body,y\nx,b\n")
    (tmp_path / "b[1].tsv").write_text("y\ta\n")
    (tmp_path / "test.jsonl").write_text('{"text": "z", "lang": "fr"}\n')
    splits = {
        "train": [
            {"files": "a*.csv", "rename": {"body": "text"}, "constants": {"lang": "en"}},
            {"files": "b[1].tsv", "header": ["text", "y"], "derive": {"lang": "{y}-{text[0]}"}},
        ],
        "test": "test.jsonl",
    }
    features = {"text": "string", "y": "label", "lang": "label"}
    manifest = support.convert(tmp_path, None, features, spec={"splits": splits})
    assert manifest.spec.features["lang"].classes == ("a-y", "en", "fr")
    assert support.stored_rows(tmp_path / "shards") == [
        {"text": [b"x"], "y": [1], "lang": [1], "row_id": [0]},
        {"text": [b"y"], "y": [0], "lang": [0], "row_id": [1]},
    ]
    assert manifest.splits["test"].features == ["text", "lang"]


@pytest.mark.parametrize("seed", range(3))
def test_holdouts_and_folds_keep_groups_whole_and_shares_even(tmp_path, seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 900, 3000)
    frame = pd.DataFrame(
        {"n": range(3000), "g": groups, "y": (groups % 10 == 0) & (rng.random(3000) < 0.8)}
    )
    divide = {"stratify": "y", "group_by": "g", "seed": seed}
    spec = {"holdout": {"validation": 0.2, "test": 0.1, **divide}, "folds": {"count": 3, **divide}}
    support.convert(tmp_path, frame, {"n": "number", "y": "label"}, spec=spec)
    shards = tmp_path / "shards"
    parts = [
        [row["n"][0] for row in support.stored_rows(shards, s)] for s in ("validation", "test")
    ]
    for fold in range(3):
        batch = next(
            iter(tfpipe.load(shards, "validation", fold=fold, batch_size=3000, pad_batches=False))
        )
        parts.append(batch["n"].numpy().tolist())
    assert sorted(n for part in parts for n in part) == list(range(3000))
    assert sum(frame.g[part].nunique() for part in parts) == frame.g.nunique()
    for part, share in zip(parts, [0.2, 0.1, *[0.7 / 3] * 3], strict=True):
        assert len(part) / 3000 == pytest.approx(share, abs=0.01)
        assert frame.y[part].mean() == pytest.approx(frame.y.mean(), abs=0.02)


def test_skipped_rows_are_listed_and_name_no_class(tmp_path):
    (tmp_path / "a.csv").write_text("n,y\n1,a\nx,ghost\n3\n4,b\n5,\n")
    features = {"n": "number", "y": "label"}
    manifest = support.convert(tmp_path, "a.csv", features, on_error="skip")
    assert manifest.spec.features["y"].classes == ("a", "b")
    assert [row["n"] for row in support.stored_rows(tmp_path / "shards")] == [[1], [4]]
    listed = map(json.loads, (tmp_path / "shards" / "skipped.jsonl").read_text().splitlines())
    assert [(row["file"], row["place"]) for row in listed] == [
        ("a.csv", f"row {n}") for n in (2, 3, 5)
    ]
    with pytest.raises(UserError, match="row 2"):
        support.convert(tmp_path, "a.csv", features)
    (tmp_path / "shards" / "manifest.json").unlink()
    with pytest.raises(UserError, match="did not finish"):
        tfpipe.train(tmp_path / "shards", tmp_path / "run")


def test_a_rerun_does_nothing_until_the_source_changes(tmp_path):
    source, manifest = tmp_path / "a.csv", tmp_path / "shards" / "manifest.json"
    source.write_text("y\na\nb\n")
    support.convert(tmp_path, "a.csv", {"y": "label"}, shard_size=1)
    stamp, written = manifest.stat(), source.stat()
    support.convert(tmp_path, "a.csv", {"y": "label"}, shard_size=1)
    assert (manifest.stat().st_ino, manifest.stat().st_mtime_ns) == (
        stamp.st_ino,
        stamp.st_mtime_ns,
    )

    source.write_text("y\na\nc\n")
    os.utime(source, ns=(written.st_atime_ns, written.st_mtime_ns))
    (tmp_path / "shards" / "notes.txt").write_text("mine")
    assert support.convert(tmp_path, "a.csv", {"y": "label"}).spec.features["y"].classes == (
        "a",
        "c",
    )
    names = {name for name in support.contents(tmp_path / "shards") if "index" not in name}
    assert names == {"manifest.json", "notes.txt", "train-00000-of-00001.tfrecord"}


def test_a_full_disk_at_any_write_leaves_a_whole_dataset_and_resumes(tmp_path, monkeypatch):
    old, new = support.review_table(30, 0), support.review_table(40, 1)
    support.convert(tmp_path / "old", old, FEATURES)
    support.convert(tmp_path / "new", new, FEATURES, shard_size=2000)
    versions = [support.contents(tmp_path / name / "shards") for name in ("old", "new")]
    encode, encoded, budget = jobs.encode_chunk, [], [0]

    def failing(action):
        def act(*arguments, **options):
            budget[0] -= 1
            if budget[0] == -1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return action(*arguments, **options)

        return act

    for name in ("create", "write", "move", "remove", "remove_files"):
        monkeypatch.setattr(storage, name, failing(getattr(storage, name)))
    monkeypatch.setattr(jobs, "encode_chunk", lambda *a: encoded.append(r := encode(*a)) or r)
    for allowed in range(1000):
        folder = shutil.copytree(tmp_path / "old", tmp_path / f"try-{allowed}")
        budget[0], encoded[:] = allowed, []
        try:
            support.convert(folder, new, FEATURES, shard_size=2000)
            break
        except OSError:
            if (folder / "shards" / "manifest.json").exists():
                assert support.contents(folder / "shards") in versions
        support.convert(folder, new, FEATURES, shard_size=2000)
        assert support.contents(folder / "shards") == versions[1]
        assert len(encoded) == 1
    assert allowed > 20


@pytest.mark.parametrize("workers", [1, 2])
def test_killed_at_random_moments_it_ends_with_the_same_bytes(job, tmp_path, workers):
    arguments, expected = job
    command = [*support.COMMAND, *arguments, str(tmp_path), "--workers", str(workers)]
    rng = random.Random(workers)
    for pattern in ("*/*/3.keys", "*/*/25.keys", "*/*/staged/train-00002*"):
        with subprocess.Popen(command) as process:
            support.wait_until(lambda p=pattern: any(tmp_path.glob(p)), process)
            time.sleep(rng.random() / 100)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    subprocess.run(command, check=True)
    assert support.contents(tmp_path) == expected


def test_ray_gives_the_same_bytes_with_a_worker_killed(job, tmp_path):
    pytest.importorskip("ray")
    isolate = [
        "unshare",
        "--map-root-user",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    if (
        not all(map(shutil.which, ("unshare", "ip")))
        or subprocess.run([*isolate, "true"]).returncode
    ):
        pytest.skip("Ray probes the network, so it is only started in a loopback-only namespace")
    script = support.ROOT / "tests" / "converter" / "ray_cluster.py"
    subprocess.run([*isolate, sys.executable, script, tmp_path, *job[0]], check=True, timeout=400)
    assert support.contents(tmp_path / "cluster") == support.contents(tmp_path / "local") == job[1]


def test_a_second_conversion_is_turned_away(tmp_path):
    folder = str(tmp_path / "shards")
    spec = {"splits": {"train": support.review_table(5, 0)}, "features": FEATURES}
    with workspace.claim(folder), pytest.raises(UserError, match="Another conversion"):
        tfpipe.shard(spec, folder)
    assert tfpipe.shard(spec, folder).splits["train"].rows == 5


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="no fsspec URIs in this pyarrow")
def test_sources_may_lie_where_shards_may_not(tmp_path):
    remote = f"fsspec+memory://{uuid.uuid4()}"
    content = support.review_table(50, 0).to_csv(index=False).encode()
    spec = {"splits": {"train": "in/*.csv"}, "features": FEATURES}
    for base, name in ((remote, "far"), (str(tmp_path), "near")):
        storage.write(f"{base}/in/a.csv", content)
        storage.write(f"{base}/in/below/b.csv", content)
        tfpipe.shard(spec, tmp_path / name, data_dir=base)
    assert support.contents(tmp_path / "far") == support.contents(tmp_path / "near")
    with pytest.raises(UserError, match="could not be loaded: TensorFlow reads only"):
        tfpipe.shard(spec, f"{remote}/shards", data_dir=remote)
    with pytest.raises(UserError, match="TensorFlow reads only"):
        tfpipe.load(f"{remote}/shards")


def test_converting_imports_no_framework(reviews, tmp_path):
    program = (
        "import json, sys, tfpipe; tfpipe.shard(*sys.argv[1:]); tfpipe.inspect(sys.argv[2]);"
        "print(json.dumps(sorted({'tensorflow', 'keras', 'torch'} & set(sys.modules))))"
    )
    assert support.run_python(program, reviews / "spec.yaml", tmp_path) == []


def test_links_neither_lose_nor_multiply_files(tmp_path):
    for name in ("hat/1.png", "hat/2.png", "shoe/3.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        support.photo(0).save(tmp_path / "in" / name)
    (tmp_path / "in" / "hat" / "a.csv").write_text("y\n1\n")
    pictures = ({"folder": "in"}, {"path": "image"})
    for name in ("gone.png", "gone.csv"):
        (tmp_path / "in" / "shoe" / name).symlink_to("nowhere")
    with pytest.raises(UserError, match="gone.png', which is a link to 'nowhere'"):
        support.convert(tmp_path, *pictures)
    assert support.convert(tmp_path, *pictures, on_error="skip").skipped_rows == 1
    with pytest.raises(UserError, match="gone.csv is a link to nowhere"):
        support.convert(tmp_path, "in/*/*.csv", {"y": "label"})

    (tmp_path / "in" / "shoe" / "gone.csv").unlink()
    (tmp_path / "in" / "hat" / "up").symlink_to("..")
    for source, features in (pictures, ("in/**/*.csv", {"y": "label"})):
        with pytest.raises(UserError, match="up.* is the same folder as"):
            support.convert(tmp_path, source, features)
