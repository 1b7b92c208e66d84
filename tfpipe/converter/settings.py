"""A conversion's options, other than the spec."""

import re
from dataclasses import dataclass

from tfpipe.plumbing.errors import UserError, brief, check_choice, check_range

DEFAULT_SHARD_SIZE = "128MB"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True, kw_only=True)
class Settings:
    shard_size: float | str = DEFAULT_SHARD_SIZE
    compression: str | None = None
    rare_share: float | None = None
    on_error: str = "fail"
    workers: int | None = None
    engine: str = "local"
    adopting: bool = False
    refusal: str = ""
    """If given, shards that are not current are an error with this message."""

    def __post_init__(self) -> None:
        check_choice("compression", self.compression or "none", ("gzip", "none"))
        check_choice("on-error policy", self.on_error, ("fail", "skip"))
        check_range(0, 1, rare_share=self.rare_share)
        if self.gzip and self.rare_share:
            raise UserError("Gzipped shards cannot have a copy of rare rows. Leave one option out.")
        found = re.fullmatch(
            r"(\d{1,15}(?:\.\d*)?)\s*([kmg]i?)?b?", str(self.shard_size).strip().lower()
        )
        if not found or (size := int(float(found[1]) * _UNITS[found[2] or ""])) < 1:
            raise UserError(f"The shard size {brief(self.shard_size)} is not a size such as 128MB.")
        object.__setattr__(self, "shard_size", min(size, 2**62))

    @property
    def gzip(self) -> bool:
        return self.compression == "gzip"
