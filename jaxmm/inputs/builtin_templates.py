"""Chat templates for models whose own files do not give the format that they were trained on."""

import os
from pathlib import Path

VLM2VEC = """\
{%- if messages | length != 1 -%}
  {{ raise_exception('the vlm2vec template takes one message') }}
{%- endif -%}
{%- if messages[0].content is string -%}
  {{ messages[0].content }}
{%- else -%}
  {%- for part in messages[0].content -%}
    {{ '' if loop.first else ' ' }}
    {{- part.text if part.type == 'text' else image_placeholder | default('<|image_pad|>') }}
  {%- endfor -%}
{%- endif -%}
"""

BY_NAME = {"vlm2vec": VLM2VEC}


def template_for_name(source: str | os.PathLike) -> str | None:
    """The built-in template that a Hub id or a folder's own name calls for. A converted copy stores it."""
    name = os.path.expanduser(source)
    if name and os.path.isdir(name):
        folder = Path(os.path.abspath(name))
        # In the Hub's cache a model's folder is named after its commit, two levels under its id.
        name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    return VLM2VEC if "vlm2vec" in name.lower() else None
