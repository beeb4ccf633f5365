"""Rendering a page that needs no other file and no network. Every value is escaped."""

import base64
import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from lobule.files import write_text

# MLflow shows a page in a sandboxed frame, where a link to `#section` leads nowhere. Elsewhere no script is needed.
SCRIPT = """
for (const link of document.querySelectorAll("nav a")) link.onclick = event => {
  event.preventDefault();
  const section = document.querySelector(link.getAttribute("href"));
  section.open = true;
  scrollBy(0, section.getBoundingClientRect().top);
};
"""


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill in one of the templates, and write it."""
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    # The page's security policy lets only the script with this hash run.
    allowed = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    write_text(path, environment.get_template(template).render(script=SCRIPT, script_hash=allowed, **values))


def data_url(content: bytes, kind: str) -> str:
    """An image file's bytes, as a URL that a page can hold."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_url(pixels: np.ndarray) -> str:
    """RGB pixels as a JPEG that a page can hold."""
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=80, subsampling=0)
    return data_url(encoded.getvalue(), "jpeg")
