"""Users' images: where a row says they are, and reading them. Every fault is a ValueError with its cause."""

import base64
import binascii
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from rlsys.contents import content_key
from rlsys.trajectory import Picture

TAG = "<image>"
MOST_PIXELS = 64_000_000
_LONGEST_PATH, _LONGEST_NAME = 1024, 255
# Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def pictures_of(value: Any, folder: Path) -> list[Picture]:
    """From a column's value: none, one or a list. A relative path starts at `folder`."""
    sources = [source_of(item, folder) for item in (value if isinstance(value, list) else [value]) if item is not None]
    return [Picture(content_key(_bytes(source)), source) for source in sources]


def open_picture(picture: Picture) -> Image.Image:
    """Upright, in RGB; what is transparent is white."""
    content, name = _bytes(picture.source), picture.source if isinstance(picture.source, Path) else "the image's bytes"
    if content_key(content) != picture.key:
        raise ValueError(f"{name} has changed since the run started")
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is over the limit of {MOST_PIXELS:,} pixels")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))  # converting would clip it to white
        elif image.mode in ("I", "F"):
            raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits, as a PNG")
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except Image.UnidentifiedImageError:
        raise ValueError(f"cannot read {name}: not one of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {name}: {error}") from None


def source_of(item: Any, folder: Path) -> Path | bytes:
    if isinstance(item, dict):  # as `datasets` stores an image
        if isinstance(item.get("bytes"), str):
            return _from_base64(item["bytes"])
        item = next((item[key] for key in ("bytes", "path", "image") if item.get(key)), item)
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str) or not item.strip():
        raise ValueError(f"an image must be a path, a data: URI, or have `bytes` or a `path`, not {item!r:.80}")
    if item.startswith("data:"):
        return _from_base64(item.partition(",")[2])
    if item.startswith(("http://", "https://")):
        raise ValueError(f"images are not downloaded; save {item:.80} beside the data")
    if len(item) > _LONGEST_PATH or max(map(len, item.split("/"))) > _LONGEST_NAME:
        raise ValueError('an image is too long for a path; write base64 as {"bytes": "..."} or as a data: URI')
    path = folder / item.removeprefix("file://")
    return path if os.path.exists(path) else folder / item.strip().replace("\\", "/")  # noqa: PTH110 (it never raises)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except binascii.Error as error:
        raise ValueError(f"an image's bytes are not base64: {error}") from None


def _bytes(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        if not source.is_file():
            raise ValueError(f"the image {source!s:.300} is missing")
        return source.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the image {source!s:.300}: {error.strerror}") from None
