"""`tfpipe verify`: every checksum and every record."""

import hashlib
from functools import partial
from itertools import repeat

from tqdm import tqdm

from tfpipe.plumbing import parallel, storage
from tfpipe.plumbing.arguments import checked
from tfpipe.shards import records
from tfpipe.shards.manifest import File, Manifest
from tfpipe.shards.parsing import Examples


@checked
def verify(shards: storage.PathLike) -> list[str]:
    """One line for each bad file; none if the shards are whole."""
    folder = storage.absolute(shards)
    files = Manifest.read(folder).all_files()
    paths = [storage.join(folder, file.path) for file in files]
    work = int(sum(file.bytes for file in files) * parallel.LIGHT_WORK)
    with parallel.start("local", None, work) as run:
        checks = run(map(partial, repeat(_check), paths, storage.Catalog().sizes(paths), files))
        return list(filter(None, tqdm(checks, "verifying", len(files), unit="file", disable=None)))


def size_problem(path: str, size: int | None, file: File) -> str | None:
    if size is None:
        return f"{path} is missing."
    return f"{path} has {size:,} bytes instead of {file.bytes:,}." if size != file.bytes else None


def _check(path: str, size: int | None, file: File) -> str | None:
    if problem := size_problem(path, size, file):
        return problem
    mismatch = f"{path} fails its checksum."
    if file.records is None:
        return None if storage.sha256(path) == file.sha256 else mismatch
    count, digest = 0, hashlib.sha256()
    try:
        for group in records.read_groups(path, digest):
            if (is_bad := Examples(group).is_bad).any():
                return f"{path}: record {count + is_bad.argmax() + 1} is not a tf.train.Example."
            count += len(group)
    except records.Damaged as error:
        return f"{path} {error}."
    if count != file.records:
        return f"{path} has {count:,} records instead of {file.records:,}."
    return None if digest.hexdigest() == file.sha256 else mismatch
