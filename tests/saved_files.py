"""Editing a model's zip, as another program or an earlier release might have written it."""

import base64
import json
import zipfile


def pickled(content):
    """A pickle as SB3 puts one into `data`."""
    return {":type:": "<class 'object'>", ":serialized:": base64.b64encode(content).decode()}


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def data_of(path):
    return json.loads(members_of(path)["data"])


def with_members(path, changes):
    """Returns the path of a copy beside it."""
    members, copy = members_of(path) | changes, path.with_name(f"edited{path.suffix}")
    with zipfile.ZipFile(copy, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return copy


def with_data(path, **changes):
    return with_members(path, {"data": json.dumps(data_of(path) | changes)})


def with_recipe(path, **changes):
    parts = data_of(path)["_parts"]
    parts["record"]["recipe"] |= changes
    return with_data(path, _parts=parts)
