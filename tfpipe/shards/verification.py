"""`tfpipe verify`: every byte of every file, against the manifest."""

from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import checked
from tfpipe.shards import records
from tfpipe.shards.manifest import File, Manifest


@checked
def verify(shards: storage.PathLike) -> list[str]:
    """One line for each bad file; none if the shards are whole."""
    folder = storage.absolute(shards)
    files = Manifest.read(folder).all_files()
    paths = [storage.join(folder, file.path) for file in files]
    with ThreadPoolExecutor() as pool:  # Reading and hashing both let other threads run.
        checks = pool.map(_check, paths, storage.Catalog().sizes(paths), files)
        return list(filter(None, tqdm(checks, "verifying", len(files), unit="file", disable=None)))


def size_problem(path: str, size: int | None, file: File) -> str | None:
    if size is None:
        return f"{path} is missing."
    return f"{path} has {size:,} bytes instead of {file.bytes:,}." if size != file.bytes else None


def _check(path: str, size: int | None, file: File) -> str | None:
    if problem := size_problem(path, size, file):
        return problem
    if storage.sha256(path) == file.sha256:
        return None
    try:
        for _ in records.read_groups(path) if file.records else ():  # To tell where.
            pass
    except records.Damaged as error:
        return f"{path} {error}."
    return f"{path} fails its checksum."
