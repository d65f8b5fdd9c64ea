from . import fields as fields
