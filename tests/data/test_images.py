"""Decoding image files."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageOps

from czsl_bench.data.images import Image, images_in, read_image
from czsl_bench.errors import UserError
from czsl_bench.files import content_key
from support import NOISE


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 100), "a.png", (100, 100, 100)),
        (Image.new("I;16", (4, 4), 100 * 257), "a.png", (100, 100, 100)),
        (Image.new("I;16B", (4, 4), 100 * 257), "a.tif", (100, 100, 100)),
        (Image.new("RGB", (4, 4), "red").quantize(), "a.gif", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 255)), "a.png", (0, 0, 0)),
        (Image.new("RGB", (4, 4), (128, 128, 128)), "a.webp", (128, 128, 128)),
    ],
)
def test_image_modes(image, name, colour):
    image.save(name)
    assert read_image(Path(name)).getpixel((1, 1)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_exif_rotation_is_undone(name):
    exif = Image.Exif()
    for exif[0x0112] in range(10):
        NOISE.save(name, exif=exif)
        with Path(name).open("rb") as file:
            assert read_image(Path(name)).tobytes() == ImageOps.exif_transpose(Image.open(file)).tobytes()


def test_odd_exif_does_not_cost_the_picture():
    # Orientation 6, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    NOISE.transpose(Image.Transpose.ROTATE_90).save("a.png", exif=odd)
    NOISE.save("b.png", exif=b"Exif\0\0not EXIF at all")
    assert read_image(Path("a.png")).tobytes() == read_image(Path("b.png")).tobytes() == NOISE.tobytes()


GREY = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("values", "name", "options"),
    [
        *(((GREY * 257).astype("u2"), name, {}) for name in ("a.tif", "a.png")),
        ((GREY * 257).astype("i4"), "a.pgm", {}),
        (((255 - GREY) * 257).astype("u2"), "a.tif", {"tiffinfo": {262: 0}}),
        (np.where(GREY == 255, 7, GREY * 257).astype("u2"), "a.png", {"transparency": 7}),
    ],
)
def test_grey_in_16_bits_gives_the_picture(values, name, options):
    Image.fromarray(values).save(name, **options)
    assert np.array_equal(read_image(Path(name)), np.dstack([GREY] * 3))


@pytest.mark.parametrize(("value", "grey"), [(1000, 4), (5000, 19), (65535, 255)])
def test_16_bits_span_0_to_65535_whatever_the_image_holds(value, grey):
    Image.fromarray(np.full((4, 4), value, "u2")).save("a.png")
    assert read_image(Path("a.png")).getpixel((0, 0)) == (grey,) * 3


@pytest.mark.parametrize("values", [(GREY / 255).astype("f4"), GREY.astype("f4"), (GREY * 257).astype("i4")])
def test_floats_and_wider_integers_are_refused(values):
    Image.fromarray(values).save("a.tif")
    with pytest.raises(UserError, match="Save it with 8 or 16 bits"):
        read_image(Path("a.tif"))


def test_colour_in_16_bits():
    def png(*colour):
        chunks = (
            b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(struct.pack(">x3H", *colour)),
        )
        framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (*chunks, b"IEND"))
        Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
        return Path("a.png")

    assert read_image(png(200 * 257, 100 * 257, 0)).getpixel((0, 0)) == (200, 100, 0)
    assert read_image(png(1000, 100, 0)).getpixel((0, 0)) == (3, 0, 0)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [("a.HEIC", b"", "HEIC"), ("a.jpg", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"), ("a.svg", b"<svg/>", "SVG")],
)
def test_a_format_that_is_not_read_is_named(name, content, named):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{named} files are not read"):
        read_image(Path(name))


def test_no_file_of_a_folder_is_left_out_in_silence(caplog):
    Path("a.heic").touch()
    with pytest.raises(UserError, match="Convert HEIC"):
        images_in(Path())
    NOISE.save("b.JPG"), Path("._b.JPG").touch()
    assert images_in(Path()) == [Path("b.JPG")]
    assert "1 item left out: a.heic. Convert HEIC" in caplog.text


def test_an_image_is_checked_against_its_key():
    NOISE.save("a.png")
    key = content_key(Path("a.png").read_bytes())
    assert read_image(Path("a.png"), key).tobytes() == NOISE.tobytes()
    NOISE.rotate(180).save("a.png")
    with pytest.raises(UserError, match="has changed"):
        read_image(Path("a.png"), key)


def test_cut_and_huge_images_are_refused():
    NOISE.save("a.png")
    content = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + content[24:29]
    Path("huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    Path("cut.png").write_bytes(content[:2000])
    for name, message in (("huge.png", "limit is 250,000,000"), ("cut.png", "damaged")):
        with pytest.raises(UserError, match=message):
            read_image(Path(name))
