"""Read a problem.toml, and validate its tables against the schemas in `schema`."""

import difflib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from .schema import Schema, TopLevelKeys, get_keys

_TYPE_NAMES: dict[type[inspect.Type], str] = {
    inspect.BoolType: "true or false",
    inspect.IntType: "an integer",
    inspect.FloatType: "a number",
    inspect.StrType: "text in quotes",
    inspect.DictType: "a table in braces",
}


class ConfigError(ValueError):
    """An error whose message starts with the file and the section that caused it."""


@dataclass(frozen=True)
class Section:
    """One table of the file.

    Attributes:
        label: Its name in error messages, such as "problem.toml [noise]".
        values: As written, and in the file's order. Fingerprints and keywords are taken from
            these, so that a default in the schema is part of neither.
        directory: The directory that relative paths start from.
    """

    label: str
    values: Mapping[str, Any]
    directory: Path
    is_root: bool = False

    def parse_values[Parsed: Schema](self, schema: type[Parsed], hint: str = "") -> Parsed:
        """`values` as a `schema`. `hint` is appended to the error for an unknown key."""
        self.check_keys(get_keys(schema), hint)
        # Key by key, since msgspec reports the key that failed only in its message's text.
        for field in msgspec.structs.fields(schema):
            if field.required or field.name in self.values:
                self.require_value(field.name, field.type)
        return msgspec.convert(self.values, schema)

    def check_keys(self, allowed_keys: Collection[str], hint: str = "") -> None:
        for key in self.values:
            if key in allowed_keys:
                continue
            if key in get_keys(TopLevelKeys):
                raise self.create_error(f"{key} belongs at the top, above every [section].")
            raise self.create_error(describe_unknown_name("key", key, allowed_keys) + hint)

    def require_value(self, key: str, annotation: Any) -> Any:
        """The value of `key`, which must be present and have the type `annotation`."""
        if key not in self.values:
            raise self.create_error(f"the key {key} is missing.")
        value = self.values[key]
        try:
            return msgspec.convert(value, annotation)
        except msgspec.ValidationError:
            raise self.create_error(_describe_mismatch(key, value, annotation)) from None

    def select_values(self, keys: Collection[str]) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key in keys}

    def exclude_values(self, keys: Collection[str]) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in keys}

    def resolve_path(self, name: str) -> Path:
        return self.directory / Path(name).expanduser()

    def get_table(self, key: str) -> Section:
        """The table under `key`, which is empty if the key is absent."""
        label = f"{self.label} [{key}]" if self.is_root else f"{self.label} {key}"
        values = self.require_value(key, dict) if key in self.values else {}
        return Section(label, values, self.directory)

    def create_error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.label}: {message}")

    @contextmanager
    def prefix_errors(self) -> Iterator[None]:
        """Raise the input errors of this block as a `ConfigError` that names this section."""
        try:
            yield
        except ConfigError:
            raise
        except (ValueError, TypeError, OSError) as error:
            raise self.create_error(str(error)) from error


def read_toml(path: Path) -> Section:
    """The root table of the file at `path`, not yet validated."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. `ganinverse init` writes one.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(
            f"{path} is not TOML in UTF-8: {error}. Put text in quotes, write numbers with a "
            "decimal point, and paths with forward slashes."
        ) from error
    return Section(path.name, values, path.resolve().parent, is_root=True)


def describe_unknown_name(category: str, name: str, valid_names: Collection[str]) -> str:
    """A message that suggests the nearest of `valid_names`, or else lists them."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if matches := difflib.get_close_matches(name.lower(), names_by_lowercase, 1):
        return f"unknown {category} {name!r}. Did you mean {names_by_lowercase[matches[0]]!r}?"
    return f"unknown {category} {name!r}. Choose from: {', '.join(valid_names)}."


def _describe_mismatch(key: str, value: Any, annotation: Any) -> str:
    type_info = inspect.type_info(annotation)
    match _list_alternatives(type_info):
        case [inspect.LiteralType(choices)] if isinstance(value, str):
            return describe_unknown_name(key, value, list(map(str, choices)))
    return f"{key} must be {_describe_type(type_info)}, not {value!r:.100}."


def _list_alternatives(type_info: inspect.Type) -> list[inspect.Type]:
    """The members of a union, without None, and without int if float includes it."""
    if not isinstance(type_info, inspect.UnionType):
        return [type_info]
    # A type alias within a union is a nested union.
    members = [member for item in type_info.types for member in _list_alternatives(item)]
    has_float = any(isinstance(member, inspect.FloatType) for member in members)
    omitted_types = (inspect.NoneType, inspect.IntType) if has_float else (inspect.NoneType,)
    return [member for member in members if not isinstance(member, omitted_types)]


def _describe_type(type_info: inspect.Type) -> str:
    descriptions: list[str] = []
    for alternative in _list_alternatives(type_info):
        match alternative:
            case inspect.LiteralType(choices):
                descriptions += [f'"{choice}"' for choice in choices]
            case inspect.CollectionType(item_type=inspect.AnyType()):
                descriptions.append("a list in brackets")
            case inspect.CollectionType(item_type=item_type):
                descriptions.append(f"a list in brackets (each item {_describe_type(item_type)})")
            case _:
                descriptions.append(_TYPE_NAMES[type(alternative)])
    return " or ".join(descriptions)
