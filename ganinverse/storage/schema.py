"""The type tags and keys of saved objects, which are independent of Python's names.

To rename a class or an attribute, change the Python name in its `register_type` call and keep the
tag and the keys. Any other change needs a new format version and a migration.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class TypeSchema:
    """How one class appears in a file.

    Attributes:
        attributes: For each key, the attribute or constructor argument that it holds. None for a
            class that appears only in checkpoints and in messages between ranks.
    """

    cls: type
    tag: str
    attributes: Mapping[str, str] | None

    def get_attribute(self, key: str) -> str:
        """An undeclared key is an attribute that a user has added, and keeps its name."""
        return (self.attributes or {}).get(key, key)

    def get_key(self, attribute: str) -> str:
        keys = (key for key, name in (self.attributes or {}).items() if name == attribute)
        return next(keys, attribute)


SCHEMAS_BY_TAG: dict[str, TypeSchema] = {}
SCHEMAS_BY_CLASS: dict[type, TypeSchema] = {}


def register_type[Class: type](
    tag: str, keys: str = "", /, **renamed_keys: str
) -> Callable[[Class], Class]:
    """Declare a class as part of the file format.

    Its objects are saved by their attributes. It may change that with these members:

    - ``arguments``: it is saved by these constructor arguments and its ``state_dict``.
    - ``to_parts`` and ``from_parts``: they convert it to and from a dict of attributes.
    - ``transient_fields``: attributes that are not saved.
    - ``external_fields``: attributes that may hold a user's code, which is not saved.
    - ``finish_loading``: is called last.

    Args:
        tag: The class's name in files.
        keys: The keys that equal their attribute's name, separated by spaces.
        renamed_keys: The attribute's name for each other key.
    """
    attributes = {key: key for key in keys.split()} | renamed_keys
    return lambda cls: _register_schema(cls, tag, attributes)


def register_checkpoint_type[Class: type](cls: Class) -> Class:
    """As `register_type`, under Python's names: a checkpoint belongs to one version."""
    return _register_schema(cls, f"{cls.__module__}.{cls.__name__}", None)


def get_schema(tag: str) -> TypeSchema:
    if tag not in SCHEMAS_BY_TAG:
        raise ValueError(f"It names the class {tag!r:.80}, which is unknown.")
    return SCHEMAS_BY_TAG[tag]


def get_type_tag(value: object) -> str:
    """The tag of `value`'s class, or its Python name if it has no schema."""
    schema = SCHEMAS_BY_CLASS.get(type(value))
    return schema.tag if schema else type(value).__name__


def _register_schema[Class: type](
    cls: Class, tag: str, attributes: Mapping[str, str] | None
) -> Class:
    SCHEMAS_BY_TAG[tag] = SCHEMAS_BY_CLASS[cls] = TypeSchema(cls, tag, attributes)
    return cls
