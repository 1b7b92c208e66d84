"""The one file layer: local paths and URIs alike, through pyarrow's file systems."""

from tfpipe.plumbing.storage.catalog import Catalog
from tfpipe.plumbing.storage.clients import at_once
from tfpipe.plumbing.storage.files import (
    blocks,
    copy,
    create,
    move,
    open_file,
    read,
    remove,
    remove_files,
    sha256,
    sync,
    to_json,
    write,
)
from tfpipe.plumbing.storage.listing import (
    entries,
    exists,
    files_below,
    files_in,
    glob,
    info,
    is_folder,
)
from tfpipe.plumbing.storage.paths import (
    PathLike,
    absolute,
    as_path,
    is_remote,
    is_streamable,
    join,
)

__all__ = [
    "Catalog",
    "PathLike",
    "absolute",
    "as_path",
    "at_once",
    "blocks",
    "copy",
    "create",
    "entries",
    "exists",
    "files_below",
    "files_in",
    "glob",
    "info",
    "is_folder",
    "is_remote",
    "is_streamable",
    "join",
    "move",
    "open_file",
    "read",
    "remove",
    "remove_files",
    "sha256",
    "sync",
    "to_json",
    "write",
]
