"""From IPython's bundles of media types to the fields of the SDKs' `Result`."""

import base64
import contextlib
import datetime
import math
import sys

from IPython.core.formatters import BaseFormatter
from IPython.display import display
from traitlets import ObjectName, Unicode

# Past this a table or a collection still has its text, but no `data` or `json`.
VALUES_MAX = 1_000_000
TABLE_TYPE = "application/x-varve-table"
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE_TYPE: "data",
}


class NotJson(Exception):
    pass


def as_json(root, fallback=None):
    """JavaScript cannot parse NaN, so it becomes null. `fallback` converts what JSON has no type for."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    room = VALUES_MAX

    def convert(value):
        nonlocal room
        room -= 1
        if room < 0:
            raise NotJson
        if value is None or isinstance(value, (str, int)):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, dict):
            return {str(key): convert(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [convert(item) for item in value]
        if pandas and (value is pandas.NaT or value is pandas.NA):
            return None
        if isinstance(value, (datetime.date, datetime.time)):
            return value.isoformat()
        if numpy and isinstance(value, (numpy.ndarray, numpy.bool_, numpy.integer, numpy.float32)) and value.size <= room:
            return convert(value.tolist())
        if fallback:
            return fallback(value)
        raise NotJson

    try:
        return convert(root)
    except (NotJson, RecursionError):
        return None


class TableFormatter(BaseFormatter):
    format_type = Unicode(TABLE_TYPE)
    print_method = ObjectName("_repr_varve_table_")
    _return_type = dict


def columns_of(frame):
    if frame.size > VALUES_MAX:
        return None
    return as_json({name: column.tolist() for name, column in frame.items()}, fallback=str)


def add_formatters(shell):
    formatter = shell.display_formatter
    formatter.formatters[TABLE_TYPE] = TableFormatter(parent=formatter)
    formatter.active_types = formatter.format_types
    formatter.formatters[TABLE_TYPE].for_type_by_name("pandas.core.frame", "DataFrame", columns_of)
    for collection in (dict, list):
        formatter.formatters["application/json"].for_type(collection, as_json)
    # An image's `show()` would look for a desktop.
    with contextlib.suppress(ImportError):
        from PIL import Image

        Image.Image.show = lambda image, title=None: display(image)


def result_event(bundle, is_main):
    event = {"type": "result", "is_main_result": is_main}
    for media_type, value in bundle.items():
        if isinstance(value, bytes):
            value = base64.b64encode(value).decode()
        elif not isinstance(value, str) and media_type != TABLE_TYPE:
            value = as_json(value, fallback=str)
        if media_type in FIELDS:
            event[FIELDS[media_type]] = value
        else:
            event.setdefault("extra", {})[media_type] = value
    # As in E2B's, a string comes without its quotes.
    text = event.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        event["text"] = text[1:-1]
    return event
