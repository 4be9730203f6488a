"""Users' images: where a row says they are, and reading them. Every fault is a ValueError with its cause."""

import base64
import binascii
import io
import os
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from rlsys.model.tree.prefix_tree import content_key
from rlsys.trajectory import Picture
from rlsys.utils.folders import as_on_disk

MOST_PIXELS = 250_000_000  # phones take photos of 200 million
_LONGEST_PATH = 1024
_LONGEST_NAME = 255
# Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_JPEG_START = b"\xff\xd8\xff"
# By EXIF orientation, what turns the stored pixels upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's guard against decompression bombs warns from 89 million pixels. It has only this setting for the whole
# process, which also holds where a model's image processor crops.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


def image_suffixes() -> list[str]:
    """Returns the file name endings of the formats that rlsys reads, such as `.jpg` and `.jfif`."""
    return sorted(suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS)


def is_image_file(file: Path) -> bool:
    """Returns whether the file has the header of a format that rlsys reads, whatever its name."""
    with file.open("rb") as stream:
        if stream.read(len(_JPEG_START)) == _JPEG_START:
            return True  # Pillow's own reader refuses some EXIF blocks that rlsys accepts
        try:
            Image.open(stream, formats=_FORMATS)
        except (OSError, ValueError, Image.DecompressionBombError):
            return False
    return True


def pictures_of(value: Any, folder: Path) -> list[Picture]:
    """Returns the pictures in a cell, which holds None, one image or a list. A relative path starts at `folder`."""
    sources = [source_of(item, folder) for item in (value if isinstance(value, list) else [value]) if item is not None]
    return [Picture(content_key(_bytes(source)), source) for source in sources]


def open_picture(picture: Picture) -> Image.Image:
    """Returns the decoded image: upright, in RGB and without metadata. Transparent pixels become white."""
    content = _bytes(picture.source)
    name = picture.source if isinstance(picture.source, Path) else "the image's bytes"
    if content_key(content) != picture.key:
        raise ValueError(f"{name} has changed since the run started")
    return decode_image(content, str(name))


def decode_image(content: bytes, name: str) -> Image.Image:
    """Returns the image in a file's `content`, as `open_picture` does. A ValueError calls it `name`."""
    try:
        image = _decode(content)
        # Not ImageOps.exif_transpose: it writes all tags anew, and fails on one of an unusual type.
        if (transpose := _UPRIGHT.get(_orientation(image))) is not None:
            image = image.transpose(transpose)
        image = _rgb_on_white(image)
    except Image.UnidentifiedImageError:
        raise ValueError(f"cannot read {name}: not one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"cannot read {name}: it is over the limit of {MOST_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, TypeError, struct.error) as error:
        raise ValueError(f"cannot read {name}: {error}") from None
    image.info.clear()  # or an image processor would find the orientation, and turn it again
    return image


def source_of(item: Any, folder: Path) -> Path | bytes:
    """Returns the path or the bytes of one image in a cell. A relative path starts at `folder`."""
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
    path = as_on_disk(folder / item.removeprefix("file://"))
    if os.path.exists(path):  # noqa: PTH110 (it never raises)
        return path
    return as_on_disk(folder / item.strip().replace("\\", "/"))


class _Jpeg(JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Skips the resolution: it is unused, and Pillow rejects a JPEG that stores it as a very short text."""


def _decode(content: bytes) -> Image.Image:
    """Refuses an image that is too large by its header, before any pixel is decoded."""
    stream = io.BytesIO(content)
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = _Jpeg(stream) if content.startswith(_JPEG_START) else Image.open(stream, formats=_FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MOST_PIXELS:,} pixels")
    image.load()
    return image


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation. As in viewers, it is 1 (upright) if the EXIF block has none or is unreadable."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):
        return 1


def _rgb_on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))  # converting would clip it to white
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits, as a PNG")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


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
