"""The record of the files that runs wrote in an output directory."""

import hashlib
import itertools
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ..runtime.files import write_atomically
from ..storage.archive import Archive


@dataclass
class ManifestEntry:
    """One result.

    Attributes:
        inputs: The fingerprint of what it was made from.
        sha256: Of its content as written. None if that is unknown, so that it is never deleted.
        is_outdated: Whether a result that it was made from has been replaced.
    """

    inputs: str
    sha256: str | None
    is_outdated: bool = False


class Manifest:
    """The entries of `directory` by file name, saved in `work_directory`."""

    def __init__(self, directory: Path, work_directory: Path) -> None:
        self.directory = directory
        self.path = work_directory / "manifest.json"
        self.entries: dict[str, ManifestEntry] = {}
        try:
            saved_entries = json.loads(self.path.read_bytes())
            names = saved_entries.keys() & {path.name for path in directory.iterdir()}
            self.entries = {name: ManifestEntry(**saved_entries[name]) for name in names}
        except FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError:
            self._restore_entries(work_directory)

    def record_file(self, name: str, inputs: str) -> None:
        self.entries[name] = ManifestEntry(inputs, _compute_sha256(self.directory / name))
        self.save_entries()

    def is_unmodified(self, name: str) -> bool:
        """Whether the file still has the content that a run wrote."""
        entry, path = self.entries.get(name), self.directory / name
        return entry is not None and path.is_file() and entry.sha256 == _compute_sha256(path)

    def save_entries(self) -> None:
        content = {name: asdict(entry) for name, entry in sorted(self.entries.items())}
        write_atomically(self.path, json.dumps(content, indent=1).encode(), overwrite=True)

    def _restore_entries(self, work_directory: Path) -> None:
        """Recover entries from the fingerprints in stage files and in reports' `.inputs` files."""
        for stem in ("prior", "sampler", "calibration", "posterior"):
            self._add_stage_file(f"{stem}.safetensors")
        for number in itertools.count(1):
            if not self._add_stage_file(f"posterior-{number}.safetensors"):
                break
        records = list(work_directory.glob("report*.html.inputs"))
        for record in records:
            suffix = record.name.removeprefix("report").removesuffix(".html.inputs")
            for template in (
                "report{}.html",
                "summary{}.json",
                "posterior{}.nc",
                "posterior{}.vtu",
            ):
                if (self.directory / (name := template.format(suffix))).is_file():
                    self.entries[name] = ManifestEntry(record.read_text(errors="replace"), None)
        self.save_entries()
        for record in records:
            record.unlink()

    def _add_stage_file(self, name: str) -> bool:
        """A file that a user saved from Python has no `inputs`."""
        try:
            inputs = Archive(self.directory / name).inputs
        except OSError, ValueError:
            return False
        if inputs:
            self.entries[name] = ManifestEntry(inputs, _compute_sha256(self.directory / name))
        return bool(inputs)


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
