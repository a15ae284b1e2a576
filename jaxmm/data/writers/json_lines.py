"""A line of a JSON Lines file."""

import json
import re
from typing import Any

# JSON allows these bare, but str.splitlines would end the line at them.
_LINE_SEPARATORS = re.compile("[\x85\u2028\u2029]")


def encode_line(content: dict[str, Any]) -> bytes:
    """Without its line break."""
    text = json.dumps(content, ensure_ascii=False)
    text = _LINE_SEPARATORS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode(errors="backslashreplace")  # which writes half a surrogate pair as JSON does
