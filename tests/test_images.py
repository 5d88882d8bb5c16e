"""Images in each format as other programs write them, whole and damaged, against Pillow."""

import io
import random
import struct
import zlib

import numpy as np
import openai
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from .pictures import distance, forced, noise, refused, saved

pillow_heif.register_heif_opener()
PHOTO = noise(90, 50)


def orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def as_shown(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":
        image = Image.fromarray((np.array(image) / 257).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def exif_of_type(kind, value):
    """Returns EXIF data with an orientation of 6 in another type than the standard's 16 bits."""
    entry = struct.pack(">HHI", ExifTags.Base.Orientation, kind, 1) + value
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 1) + entry + bytes(4)


def with_text(keyword, text, **options):
    (chunks := PngImagePlugin.PngInfo()).add_text(keyword, text, **options)
    return saved(PHOTO, pnginfo=chunks)


def with_last_chunk(kind, data):
    png, chunk = saved(PHOTO), kind + data
    return png[:-12] + len(data).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[-12:]


def with_stray_bytes(jpeg):
    return jpeg.replace(b"\xff\xdb", bytes(8) + b"\xff\xdb", 1)


XMP = '<rdf:Description tiff:Orientation="6"/>'
PROFILE = f"\nexif\n{len(orientation_exif(6).tobytes())}\n{orientation_exif(6).tobytes().hex()}\n"
FILM = b"\0\0\0\x18ftypmp42" + random.Random(0).randbytes(5000)
BILEVEL = PHOTO.convert("L").point(lambda level: 255 * (level > 128)).convert("1")
FADING = Image.merge("RGBA", [*PHOTO.split(), noise(90, 50, seed=1).convert("L")])
FILES = {
    "grey": saved(PHOTO.convert("L")),
    "grey and alpha": saved(FADING.convert("LA")),
    "one bit": saved(PHOTO.convert("1")),
    "16 bits": saved(Image.fromarray(np.array(PHOTO.convert("L"), np.uint16) * 257)),
    "alpha": saved(FADING),
    "palette": saved(PHOTO.quantize(8), transparency=3),
    "rotated png": saved(PHOTO, exif=orientation_exif(8)),
    "webp": saved(FADING, "WEBP", lossless=True, exif=orientation_exif(6)),
    "gif": saved(PHOTO.quantize(8), "GIF", transparency=2, save_all=True, append_images=[FADING]),
    "lossy webp": saved(PHOTO, "WEBP"),
    "lossy grey": saved(PHOTO.convert("L"), "JPEG"),
    "lossy cmyk": saved(PHOTO.convert("CMYK"), "JPEG", quality=95),
    "lossy progressive": saved(PHOTO, "JPEG", progressive=True, subsampling=0),
    "lossy with a trailer": saved(PHOTO, "JPEG") + b"\xff\xda a motion photo's film",
    **{f"lossy rotated {n}": saved(PHOTO, "JPEG", exif=orientation_exif(n)) for n in range(2, 9)},
    "lossy rotated by 32 bits": saved(PHOTO, "JPEG", exif=exif_of_type(4, b"\0\0\0\6")),
    "lossy rotated by signed bits": saved(PHOTO, "JPEG", exif=exif_of_type(8, b"\0\6\0\0")),
    "lossy rotated by xmp": saved(PHOTO, "JPEG", xmp=XMP.encode()),
    "lossy with exif against xmp": saved(PHOTO, "JPEG", exif=orientation_exif(1), xmp=XMP.encode()),
    "png rotated by 32 bits": saved(PHOTO, exif=exif_of_type(4, b"\0\0\0\6")),
    "png rotated after its pixels": with_last_chunk(b"eXIf", orientation_exif(6).tobytes()[6:]),
    "png rotated by imagemagick": with_text("Raw profile type exif", PROFILE, zip=True),
    "png rotated by xmp": with_text("XML:com.adobe.xmp", PngImagePlugin.iTXt(XMP)),
    "webp rotated by xmp": saved(PHOTO, "WEBP", lossless=True, xmp=b"<tiff:Orientation>8<"),
    "lossy motion photo": saved(PHOTO, "JPEG") + FILM,
    "lossy progressive motion photo": saved(PHOTO, "JPEG", progressive=True) + FILM,
    "lossy mpo": saved(
        PHOTO, "MPO", save_all=True, append_images=[noise(20, 20)], exif=orientation_exif(6)
    ),
    "lossy with restarts": saved(PHOTO, "JPEG", restart_marker_blocks=3),
    "lossy with padding": saved(PHOTO, "JPEG")[:-2] + bytes(40) + b"\xff\xd9",
    "lossy with stray bytes": with_stray_bytes(saved(PHOTO, "JPEG")),
    "bmp": saved(PHOTO, "BMP"),
    "bmp with a palette": saved(PHOTO.quantize(8), "BMP"),
    "tiff": saved(FADING, "TIFF", compression="tiff_lzw"),
    "rotated tiff": saved(
        PHOTO, "TIFF", compression="tiff_adobe_deflate", exif=orientation_exif(6)
    ),
    "lossy tiff": saved(PHOTO, "TIFF", compression="jpeg"),
    "fax": saved(BILEVEL, "TIFF", compression="group4"),
    "fax of a machine": saved(BILEVEL, "TIFF", compression="group4", tiffinfo={262: 0, 266: 2}),
    "still gif": saved(PHOTO, "GIF"),
    # Decoders place subsampled colours differently, which shows in so small an image.
    "lossy heic": saved(PHOTO, "HEIF", quality=95, chroma=444),
    "lossy heic of a phone": saved(noise(1100, 600), "HEIF", tile_size=512),
    "lossy rotated heic": saved(
        PHOTO, "HEIF", quality=95, chroma=444, exif=orientation_exif(6).tobytes()
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_an_image_is_read_as_pillow_shows_it(vision_node, name):
    plain = as_shown(FILES[name]).convert("RGB")
    expected = forced(vision_node, plain)
    # Decoders round differently.
    assert distance(forced(vision_node, FILES[name]), expected) <= 0.02 * ("lossy" in name)
    assert distance(forced(vision_node, ImageOps.flip(plain)), expected) > 0.04


def test_each_page_of_a_tiff_is_read(vision_node):
    pages = [PHOTO, noise(40, 70, seed=1), noise(30, 30, seed=2)]
    file = saved(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    assert forced(vision_node, file) == forced(vision_node, *pages)
    many = saved(PHOTO, "TIFF", save_all=True, append_images=[PHOTO] * 49)
    assert "makes 350 tiles" in refused(vision_node, many)


def test_a_tiff_that_the_decoder_cannot_read_is_named(vision_node):
    for file in [saved(PHOTO.quantize(8), "TIFF"), saved(BILEVEL, "TIFF", compression="group3")]:
        complaint = refused(vision_node, file)
        assert "cannot read" in complaint and "tiff" in complaint.lower()


def test_a_photo_of_108_megapixels(vision_node):
    small = noise(120, 90)
    large = small.resize((12000, 9000), Image.Resampling.NEAREST)
    found = forced(vision_node, saved(large, "JPEG", exif=orientation_exif(6)))
    assert distance(found, forced(vision_node, small.rotate(-90, expand=True))) < 0.02


@pytest.mark.parametrize(
    "name",
    [
        *["alpha", "still gif", "webp", "lossy webp", "bmp", "tiff", "fax", "lossy heic"],
        *["lossy grey", "lossy progressive", "lossy with restarts"],
    ],
)
def test_a_file_that_is_cut_short_is_refused_unless_its_picture_is_whole(vision_node, name):
    file, refusals = FILES[name], 0
    whole = forced(vision_node, file)
    for share in [0.2, 0.5, 0.8, 0.95]:
        try:
            assert forced(vision_node, file[: int(share * len(file))]) == whole
        except openai.BadRequestError as error:
            refusals += "damaged" in error.message
    assert refusals > 0


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_that_is_damaged_within_a_scan_is_refused(vision_node, options):
    file = saved(noise(300, 200), "JPEG", quality=95, **options)
    middle = (file.rindex(b"\xff\xda") + len(file)) // 2
    before, after = file[:middle], file[middle + 400 :]
    assert "is a damaged image" in refused(vision_node, before + b"\xff\0" * 200 + after)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
def test_a_baseline_jpeg_whose_scan_is_too_short_is_refused(vision_node, options):
    file = saved(noise(300, 200), "JPEG", quality=95, **options)
    before, after = file[: len(file) // 2], file[len(file) // 2 + 400 :]
    for rest in [b"\xff\xd9", after, bytes(400) + after]:
        assert "is a damaged image" in refused(vision_node, before + rest)


def test_a_progressive_jpeg_that_ends_between_scans_is_refused(vision_node):
    file = FILES["lossy progressive"]
    assert "is a damaged image" in refused(vision_node, file[: file.rindex(b"\xff\xc4")])


def test_a_changed_byte_in_a_png_is_refused(vision_node):
    file = bytearray(saved(PHOTO, compress_level=0))
    file[len(file) // 2] ^= 1
    assert "is a damaged image" in refused(vision_node, bytes(file))
