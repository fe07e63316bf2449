"""Files that the release b663aee wrote."""

from pathlib import Path

RELEASED = Path(__file__).parents[1] / "client" / "released"


def fields(value, path=""):
    """The path and the type of everything in a JSON document."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    return {(path, "number" if isinstance(value, int | float) else type(value).__name__)}
