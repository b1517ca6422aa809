"""Decodes image files to upright 8-bit RGB."""

import io
import logging
import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from czsl_bench.errors import UserError, list_names, pluralize
from czsl_bench.files import content_key

MAX_PIXELS = 250_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
# The formats that we cannot read. They are listed so that an error can name the format.
OTHER_FORMATS = {".heic": "HEIC", ".heif": "HEIC", ".jxl": "JPEG XL", ".jp2": "JPEG 2000", ".exr": "OpenEXR"}
OTHER_FORMATS |= {".svg": "SVG", ".pdf": "PDF", ".eps": "EPS", ".psd": "Photoshop"}
OTHER_FORMATS |= dict.fromkeys((".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"), "camera raw")
# Naming the formats keeps Pillow from handing a file to an outside program, as it does for EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, OverflowError, struct.error)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_DIM_VALUE = 267  # out of 65,535; this rounds to 1 out of 255
DIM_IS_AMBIGUOUS = (
    "16 bits but only 8-bit values, so it is unclear whether 255 or 65,535 is white. Save {} with 8 bits."
)
log = logging.getLogger(__name__)
_limit_lock = threading.Lock()
_pillow_limits: list[int | None] = []  # one for each thread that is inside `own_size_limit`; the first is the caller's


@contextmanager
def own_size_limit() -> Iterator[None]:
    """Turns off Pillow's size limit, which is below a phone's 200 million pixels. We check MAX_PIXELS instead."""
    with _limit_lock:
        _pillow_limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        with _limit_lock:
            Image.MAX_IMAGE_PIXELS = _pillow_limits.pop()


def images_in(folder: Path) -> list[Path]:
    """Returns the images directly in a folder, and logs a warning that names any other files."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith(("._", ".DS_Store")))
    images = [path for path in entries if path.suffix.lower() in SUFFIXES]
    others = [path for path in entries if path.suffix.lower() not in SUFFIXES]
    formats = sorted({OTHER_FORMATS[suffix] for path in others if (suffix := path.suffix.lower()) in OTHER_FORMATS})
    fix = f" Convert {' and '.join(formats)} files to JPEG or PNG." if formats else ""
    if not images:
        raise UserError(
            f"{folder} holds no image that can be read.{fix or ' Give image files, or the folder that they are in.'}"
        )
    if others:
        log.warning(
            f"{folder}: {pluralize(len(others), 'item')} left out: {list_names(path.name for path in others)}.{fix}"
        )
    return images


@own_size_limit()
def read_image(path: Path, key: int | None = None) -> Image.Image:
    """Returns an image as upright RGB. Raises UserError if `key` is given and is no longer the file's content key."""
    content = b""
    try:
        content = path.read_bytes()
        if key is not None and content_key(content) != key:
            raise UserError(
                f"The image {path} has changed since the dataset was read. Leave the images as they are while a "
                "command runs, and run it again."
            )
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"{path} has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}. Scale it down."
                )
            picture = _to_rgb(image, path)
            transposition = _upright_transposition(image)
            return picture if transposition is None else picture.transpose(transposition)
    except _PILLOW_ERRORS as error:
        cause = getattr(error, "strerror", None)
        explanation = f"{cause}. Replace the file or remove its row." if cause else _why_unreadable(path, content)
        raise UserError(f"Cannot read the image {path}: {explanation}") from None


def _why_unreadable(path: Path, content: bytes) -> str:
    heic = content[4:8] == b"ftyp" and re.search(b"hei[cx]|hevc", content[8:32])  # often under the name of a JPEG
    if name := "HEIC" if heic else OTHER_FORMATS.get(path.suffix.lower()):
        return f"{name} files are not read. Convert it to JPEG or PNG."
    if content.startswith((b"II*\0", b"MM\0*")):
        return "it is damaged, or is a kind of TIFF that is not read, such as colour in floats. Save it with 8 bits."
    return "it is damaged, or is not an image. Replace the file or remove its row."


def _upright_transposition(image: Image.Image) -> Image.Transpose | None:
    """Returns the transposition that undoes the EXIF orientation, if one is needed.

    We avoid ImageOps.exif_transpose, because it writes the other tags back and fails on those that cameras get wrong.
    """
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _PILLOW_ERRORS:  # image viewers also ignore EXIF data that they cannot read
        return None


def _to_rgb(image: Image.Image, path: Path) -> Image.Image:
    image.load()
    if image.mode.startswith(("I", "F")):
        image = _grey_to_8_bits(image, path)
    if image.has_transparency_data:  # the colour of a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _has_16_bits(image: Image.Image) -> bool:
    # Pillow gives a PGM of over 8 bits as 32-bit integers, which it has scaled to 16.
    return image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")


def _grey_to_8_bits(image: Image.Image, path: Path) -> Image.Image:
    """Scales a 16-bit grey image to 8 bits. Pillow's own conversion would clip the values at 255."""
    if not _has_16_bits(image):
        raise UserError(
            f"Cannot read the image {path}: floats, and signed or 32-bit integers, do not say which value is white. "
            "Save it with 8 or 16 bits."
        )
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if 0 < values.max() <= _MAX_DIM_VALUE:
        raise UserError(f"The image {path} has {DIM_IS_AMBIGUOUS.format('it')}")
    white = 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    grey = np.rint(values / (white / 255)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


@own_size_limit()
def is_dim(content: bytes) -> bool:
    """Returns whether an image is 16-bit grey with only 8-bit values. It is then nearly black, or was saved wrongly."""
    with suppress(*_PILLOW_ERRORS), Image.open(io.BytesIO(content), formats=("PNG", "TIFF", "PPM")) as image:
        if _has_16_bits(image) and image.width * image.height <= MAX_PIXELS:
            return bool(0 < np.asarray(image).max() <= _MAX_DIM_VALUE)
    return False


def pixel_key(path: Path) -> int:
    """Returns a hash of an image's pixels, which does not depend on the file's format or tags."""
    if not os.path.isfile(path):  # a pipe or a device would be read for ever
        raise UserError(f"There is no image file {path}.")
    image = read_image(path)
    return content_key(struct.pack("<II", *image.size) + image.tobytes())
