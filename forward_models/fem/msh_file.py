"""Triangles and physical curves from Gmsh's MSH files, read as data only.

meshio reads the legacy versions. It cannot read MSH 4.2, and in MSH 4 it drops signed and
repeated physical tags, so that version is parsed here. Gmsh's own library is not used, because it
executes scripts in and beside the file that it opens, and needs OpenGL to be imported.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..sparse.system import FloatArray, IndexArray

Tag = str | int
#: Points, triangles, and the edges of each physical curve.
MeshArrays = tuple[FloatArray, IndexArray, dict[Tag, IndexArray]]

# Gmsh's element types.
_POINT = 15
_LINE = 1
_TRIANGLE = 2
_NODE_COUNTS = {_POINT: 1, _LINE: 2, _TRIANGLE: 3}
_SECTION_START = re.compile(rb"\s*\$(\w+)[ \t\r]*\n")
_CURVE_NAME = re.compile(rb'^\s*1\s+(-?\d+)\s+"(.*)"', re.MULTILINE)


class _ElementTypeError(ValueError):
    """The file is valid, but its elements are not supported."""


@dataclass(frozen=True)
class _Format:
    """The ``$MeshFormat`` section. `byte_order` is "<" or ">", or None for an ASCII file."""

    version: float
    byte_order: str | None
    size_bytes: int


class _SectionReader:
    """The numbers of one ASCII or binary section, in order."""

    def __init__(self, content: bytes, file_format: _Format) -> None:
        self._content = content
        self._format = file_format
        self._position = 0
        self._numbers = None if file_format.byte_order else np.fromstring(content, sep=" ")

    def read_floats(self, count: int) -> FloatArray:
        return self._read_array("f8", count).astype(np.float64)

    def read_ints(self, count: int) -> list[int]:
        return self._read_array("i4", count).astype(np.int64).tolist()

    def read_sizes(self, count: int) -> IndexArray:
        return self._read_array(f"u{self._format.size_bytes}", count).astype(np.int64)

    def read_count(self) -> int:
        return int(self.read_sizes(1)[0])

    def require_end(self) -> None:
        """Raise if data remain, which means that the counts or the layout were wrong."""
        if self._numbers is None:
            has_data = bool(self._content[self._position :].strip())
        else:
            has_data = self._position < len(self._numbers)
        if has_data:
            raise ValueError("a section holds more data than its counts declare")

    def _read_array(self, dtype: str, count: int) -> np.ndarray:
        source = self._content if self._numbers is None else self._numbers
        stop = self._position + count * (np.dtype(dtype).itemsize if self._numbers is None else 1)
        if not self._position <= stop <= len(source):
            raise ValueError("a section holds less data than its counts declare")
        start = self._position
        self._position = stop
        if self._numbers is None:
            return np.frombuffer(self._content, f"{self._format.byte_order}{dtype}", count, start)
        values = self._numbers[start:stop]
        if dtype != "f8" and not ((np.abs(values) <= 2**53) & (values == values.round())).all():
            raise ValueError("a tag or a count is not an integer")
        return values


def read_msh(path: Path) -> MeshArrays:
    """The mesh in an ASCII or binary MSH file, with physical curves by number and by name."""
    import meshio

    content = path.read_bytes()
    try:
        sections = _split_sections(content)
        file_format = _parse_format(sections["MeshFormat"])
        if sections["ParametricNodes"]:
            raise ValueError("MSH 2 is not supported with Mesh.SaveParametric")
        if file_format.version < 4 or (file_format.version == 4 and file_format.byte_order):
            # meshio.read would print, and end the process, on a file that it cannot parse.
            points, triangles, curves = convert_meshio_mesh(meshio.gmsh.read(path))
        else:
            points, triangles, curves = _parse_version_4(sections, file_format)
    except _ElementTypeError:
        raise
    except (meshio.ReadError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise ValueError(
            f"{path} is not a readable Gmsh mesh ({error!r}). Export it from Gmsh as MSH 4.2, 4.1 "
            "or 2.2; for other formats, pass the result of meshio.read."
        ) from error
    # meshio keeps one group for each name, although a curve and a surface may share the name.
    names = defaultdict(list)
    for group, name in _CURVE_NAME.findall(b"\n".join(sections["PhysicalNames"])):
        if abs(int(group)) in curves:
            names[name.decode(errors="replace")].append(curves[abs(int(group))])
    return points, triangles, curves | {name: np.vstack(edges) for name, edges in names.items()}


def convert_meshio_mesh(mesh: Any) -> MeshArrays:
    """The arrays of a ``meshio.Mesh``, with its line sets and physical curves."""
    cells = mesh.cells_dict
    if "triangle" not in cells or cells.keys() - {"vertex", "line", "triangle"}:
        _reject_element_types(sorted(cells))
    line_indices: defaultdict[Tag, list[IndexArray]] = defaultdict(list)
    groups = np.abs(mesh.cell_data_dict.get("gmsh:physical", {}).get("line", []))
    for group in np.unique(groups[groups > 0]):
        line_indices[int(group)].append(np.flatnonzero(groups == group))
    # In MSH 4, only the sets record the second and later groups that a curve belongs to.
    for name, indices in mesh.cell_sets_dict.items():
        if not name.startswith("gmsh:") and "line" in indices:
            line_indices[name].append(indices["line"].astype(np.int64))
    for name, group_and_dimension in mesh.field_data.items():
        if np.shape(group_and_dimension) == (2,) and group_and_dimension[1] == 1:
            group = abs(int(group_and_dimension[0]))
            line_indices[name] = line_indices[group] = line_indices[name] + line_indices[group]
    curves = {tag: cells["line"][np.hstack(parts)] for tag, parts in line_indices.items() if parts}
    return mesh.points, _drop_repeated_triangles(cells["triangle"]), curves


def _drop_repeated_triangles(triangles: IndexArray) -> IndexArray:
    """MSH 2 repeats a triangle for each of its groups, and a partition for each ghost cell."""
    _, first_indices = np.unique(np.sort(triangles), axis=0, return_index=True)
    return triangles[np.sort(first_indices)]


def _reject_element_types(names: list[str]) -> NoReturn:
    raise _ElementTypeError(
        f"The mesh must consist of 3-node triangles but has {names}. In Gmsh, mesh "
        "in 2D at order 1, and put the surface in a physical group so that it is saved."
    )


def _split_sections(content: bytes) -> defaultdict[str, list[bytes]]:
    """The contents of the sections by name. The format allows a section to be repeated."""
    sections = defaultdict(list)
    position = 0
    while start := _SECTION_START.match(content, position):
        name = start[1].decode()
        end = content.find(b"$End" + start[1], start.end())
        if end < 0:
            raise ValueError(f"${name} has no $End{name}, so the file is truncated")
        sections[name].append(content[start.end() : end])
        position = end + len(f"$End{name}")
    if content[position:].strip():
        raise ValueError(f"no section starts at byte {position}")
    return sections


def _parse_format(sections: list[bytes]) -> _Format:
    if not sections:
        raise ValueError("it has no $MeshFormat section")
    line, _, binary_one = sections[0].partition(b"\n")
    version, file_type, size_bytes = line.decode().split()
    if not 2 <= float(version) <= 4.2 or int(size_bytes) not in (4, 8):
        raise ValueError(f"version {version} with data size {size_bytes} is not supported")
    byte_order = "<" if binary_one.startswith(b"\x01") else ">"
    return _Format(float(version), byte_order if int(file_type) else None, int(size_bytes))


def _parse_version_4(sections: dict[str, list[bytes]], file_format: _Format) -> MeshArrays:
    from meshio.gmsh import gmsh_to_meshio_type

    def open_sections(name: str) -> Iterator[_SectionReader]:
        for content in sections[name]:
            yield (reader := _SectionReader(content, file_format))
            reader.require_end()

    version = file_format.version
    curve_groups: dict[int, set[int]] = {}
    for name in ("Entities", "PartitionedEntities"):
        for reader in open_sections(name):
            curve_groups |= _read_curve_groups(reader, version, is_partitioned=name != "Entities")
    node_blocks = [
        block for reader in open_sections("Nodes") for block in _read_node_blocks(reader, version)
    ]
    if not node_blocks:
        raise ValueError("it has no nodes")
    node_tags, points = map(np.concatenate, zip(*node_blocks, strict=True))
    order = np.argsort(node_tags, kind="stable")

    triangles = []
    curves = defaultdict(list)
    for reader in open_sections("Elements"):
        for _, entity, element_type, count in _read_block_headers(reader, version):
            if element_type not in _NODE_COUNTS:
                _reject_element_types([gmsh_to_meshio_type.get(element_type, str(element_type))])
            width = 1 + _NODE_COUNTS[element_type]
            tags = reader.read_sizes(count * width).reshape(count, width)[:, 1:]
            nodes = order[np.searchsorted(node_tags, tags, sorter=order).clip(max=len(order) - 1)]
            if (node_tags[nodes] != tags).any():
                raise ValueError(
                    f"an element has the unknown node {tags[node_tags[nodes] != tags][0]}"
                )
            if element_type == _TRIANGLE:
                triangles.append(nodes)
            elif element_type == _LINE and count:
                for group in curve_groups.get(entity, ()):
                    curves[group].append(nodes)
    if not triangles:
        _reject_element_types(["line"] if curves else [])
    edges: dict[Tag, IndexArray] = {group: np.vstack(curves[group]) for group in sorted(curves)}
    return points, _drop_repeated_triangles(np.vstack(triangles)), edges


def _read_curve_groups(
    reader: _SectionReader, version: float, *, is_partitioned: bool
) -> dict[int, set[int]]:
    """The physical groups of each curve, from ``$Entities`` or ``$PartitionedEntities``."""
    if is_partitioned:
        reader.read_count()  # Partitions.
        reader.read_ints(2 * reader.read_count())  # Ghost entities.
    curve_groups = {}
    for dimension, entity_count in enumerate(reader.read_sizes(4).tolist()):
        for _ in range(entity_count):
            (entity,) = reader.read_ints(1)
            parent_dimension = dimension
            if is_partitioned:
                parent_dimension, _ = reader.read_ints(2)
                reader.read_ints(reader.read_count())  # Its partitions.
            reader.read_floats(3 if dimension == 0 and version > 4 else 6)  # Its bounding box.
            # A tag's sign is the curve's orientation in the group.
            groups = set(map(abs, reader.read_ints(reader.read_count())))
            if dimension > 0:
                reader.read_ints(reader.read_count())  # Its bounding entities.
                if version >= 4.2:
                    reader.read_ints(2 * reader.read_count())  # Embedded (dimension, tag) pairs.
            # A cut between partitions may inherit the groups of the surface that it divides.
            if dimension == parent_dimension == 1:
                curve_groups[entity] = groups
    return curve_groups


def _read_block_headers(reader: _SectionReader, version: float) -> Iterator[tuple[int, ...]]:
    """Each block's entity dimension, entity tag, type and size; the caller reads its content."""
    for _ in range(reader.read_sizes(4 if version > 4 else 2)[0]):
        dimension, entity, block_type = reader.read_ints(3)
        if version == 4:
            dimension, entity = entity, dimension
        yield dimension, entity, block_type, reader.read_count()


def _read_node_blocks(
    reader: _SectionReader, version: float
) -> Iterator[tuple[IndexArray, FloatArray]]:
    """Each block's node tags and ``(nodes, 3)`` coordinates."""
    for dimension, _, is_parametric, count in _read_block_headers(reader, version):
        width = 3 + (dimension if is_parametric else 0)
        if version == 4:
            rows = reader.read_floats(count * (1 + width)).reshape(count, 1 + width)
            yield rows[:, 0].astype(np.int64), rows[:, 1:4]
        else:
            tags = reader.read_sizes(count)
            yield tags, reader.read_floats(count * width).reshape(count, width)[:, :3]
