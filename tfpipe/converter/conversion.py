"""`tfpipe shard`: claim the folder, build the dataset unless it is current, and publish it."""

import hashlib
import json
import sys
from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa

import tfpipe
from tfpipe.converter import workspace
from tfpipe.converter.inputs import inputs_of
from tfpipe.converter.job import Job
from tfpipe.converter.settings import DEFAULT_SHARD_SIZE, Settings
from tfpipe.converter.sources import chunks_of, first_block
from tfpipe.converter.workspace import Workspace
from tfpipe.features.base import Feature
from tfpipe.features.cells import is_words
from tfpipe.features.numeric import DEFAULT_BINS, Array, Number
from tfpipe.features.picture import Picture
from tfpipe.features.string import String
from tfpipe.features.text import Text
from tfpipe.plumbing import hashing, parallel, storage
from tfpipe.plumbing.arguments import checked
from tfpipe.plumbing.errors import UserError, plain_disk_errors
from tfpipe.plumbing.scratch import scratch_folder
from tfpipe.shards.manifest import File, Manifest
from tfpipe.spec.parsing import SpecLike, parse_spec, read_description
from tfpipe.spec.schema import Spec

# With less input, work files in a bucket would cost more time than a kill could lose.
WORKS_LOCALLY_BYTES = 32 << 20


@checked
def shard(
    spec: SpecLike,
    output: storage.PathLike,
    *,
    data_dir: storage.PathLike | None = None,
    shard_size: float | str = DEFAULT_SHARD_SIZE,
    compression: str | None = None,
    rare_share: float | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    engine: str = "local",
) -> Manifest:
    """Converts the data that `spec` (a YAML file or a mapping) describes into shards.

    Run again, it continues unfinished work, and does nothing if spec and data are unchanged.
    """
    settings = Settings(
        shard_size=shard_size,
        compression=compression,
        rare_share=rare_share,
        on_error=on_error,
        workers=workers,
        engine=engine,
    )
    description, where, base = read_description(spec)
    base = storage.absolute(base if data_dir is None else data_dir)
    return convert(parse_spec(description, where), base, storage.absolute(output), settings)


def convert(spec: Spec, base: str, folder: str, settings: Settings) -> Manifest:
    workspace.check_is_loadable(folder)
    files = {
        each.name: each.file
        for sources in spec.splits.values()
        for each in inputs_of(sources, base)
        if each.file
    }
    features = {}
    assets: dict[str, bytes] = {}
    for name, feature in spec.features.items():
        features[name], needed = _with_from_file(
            _with_bins(feature, spec, settings), spec, base
        ).prepare(base)
        features |= _kept_columns(feature)
        assets |= needed
    spec = replace(spec, features=features)

    with plain_disk_errors(folder), workspace.claim(folder) as check_is_held, ExitStack() as stack:
        current = workspace.current_manifest(folder)
        if current and current.adopted != settings.adopting:
            verb = "adopt" if current.adopted else "shard"
            raise UserError(
                f"{folder} holds shards that `tfpipe {verb}` made. Give another folder."
            )
        # Only adopted files are listed in a manifest, and so need the slower hash.
        digest_of = storage.sha256 if settings.adopting else _quick_digest
        catalog, paths = storage.Catalog(), list(files.values())
        digests = storage.at_once(digest_of, paths, next(iter(paths), ""))
        sources = {
            name: File(path=files[name], bytes=size or 0, sha256=digest)
            for name, size, digest in zip(files, catalog.sizes(paths), digests, strict=True)
        }
        fingerprint, input_bytes = _fingerprint(spec, base, sources, settings, catalog)
        space = Workspace(folder, fingerprint)
        may_stand = current and (settings.on_error == "skip" or not current.skipped_rows)
        if current and may_stand and space.is_done(current):
            workspace.discard_work(folder)
            return current
        if settings.refusal:
            raise UserError(settings.refusal)
        space.drop_other_work()
        is_small = input_bytes < WORKS_LOCALLY_BYTES and settings.engine == "local"
        if is_small and storage.is_remote(folder) and not current:
            space = replace(space, scratch=stack.enter_context(scratch_folder(None)))
        if not any(isinstance(each, Text | Picture) for each in spec.features.values()):
            input_bytes = int(input_bytes * parallel.LIGHT_WORK)
        with parallel.start(settings.engine, settings.workers, input_bytes) as run:
            job = Job(spec, base, space, settings, run, assets, sources, catalog)
            manifest = (job.may_stay_in_place() and job.build(True)) or job.build(False)
        assert manifest is not None
        check_is_held()
        space.publish(manifest, current)
        if current and not settings.adopting:
            print(f"Replaced the earlier shards in {folder}.", file=sys.stderr)
        return manifest


def _with_bins(feature: Feature, spec: Spec, settings: Settings) -> Feature:
    """For a number that is stratified on, or that is all there is to learn."""
    if not isinstance(feature, Number) or feature.is_binned:
        return feature
    learnable = [each for each in spec.features.values() if each.role in ("class", "numbers")]
    is_stratified = any(feature.name in part.stratify for part in spec.partitions)
    # Bins could force files that are being adopted to be written again.
    is_alone = learnable == [feature] and not settings.adopting
    return replace(feature, bins=DEFAULT_BINS) if is_stratified or is_alone else feature


def _with_from_file(feature: Feature, spec: Spec, base: str) -> Feature:
    """Set where a cell can mean nothing else: a folder's `path` as text, or a .npy file."""
    if not isinstance(feature, Text | Array) or feature.from_file is not None:
        return feature
    source, column = next(iter(spec.splits.values()))[0], feature.columns[0]
    if isinstance(feature, Text):
        is_path = source.folder and feature.columns == (source.rename.get("path", "path"),)
        return replace(feature, from_file=True) if is_path else feature
    if len(feature.columns) > 1 or not feature.shape or source.format == "tfrecord":
        return feature
    cells = first_block(source, base, [column]).columns.get(column)
    first = cells[:1].cast(pa.binary()) if cells is not None and is_words(cells.type) else None
    is_path = first is not None and (first[0].as_py() or b"").strip().lower().endswith(b".npy")
    return replace(feature, from_file=True) if is_path else feature


def _kept_columns(feature: Feature) -> dict[str, Feature]:
    """`keep` is short for a string feature beside it for each of its columns."""
    columns = feature.columns if feature.keep and feature.role != "name" else ()
    kept = (String(name=f"{feature.name}/source/{c}", columns=(c,), shown_as=c) for c in columns)
    return {each.name: each for each in kept}


def _quick_digest(path: str) -> str:
    hashes = [hashing.fingerprints([block]) for block in storage.blocks(path)]
    return hashlib.sha256(b"".join(each.tobytes() for each in hashes)).hexdigest()


def _fingerprint(
    spec: Spec, base: str, sources: dict[str, File], settings: Settings, catalog: storage.Catalog
) -> tuple[str, int]:
    """A digest of all that the output depends on, and the size of the input."""
    contents = [(name, file.sha256) for name, file in sources.items()]
    layout = [settings.shard_size, settings.gzip, settings.rare_share]
    described = [tfpipe.__version__, spec.to_dict(), layout, contents]
    digest = hashlib.sha256(json.dumps(described).encode())
    size = sum(file.bytes for file in sources.values())
    all_files = all(source.files for each in spec.splits.values() for source in each)
    if not all_files or any(feature.reads_files for feature in spec.features.values()):
        for chunk in chunks_of(spec, base, catalog):
            digest.update(chunk.file_stamps.tobytes())
            size += int(chunk.file_stamps[:, 0].sum())
            if chunk.origin not in sources:
                for name, cells in chunk.block.columns.items():
                    size += cells.nbytes
                    digest.update(name.encode())
                    digest.update(pa.record_batch({name: cells}).serialize())
    return digest.hexdigest()[:32], size
