"""The forms that an image comes in, the features that it works with, and what is refused."""

import base64
import gc
import io
import re
import struct
import sys
import weakref
import zlib

import numpy as np
import pytest
from engine.engines import wait_until_idle
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin

from images.drawing import asking, noise, saved
from images.tiny_vision import write_model, write_shallow_projector
from llamaaddon import SyncEngine
from llamaaddon._chat.images import Image as Given
from llamaaddon.engine._input.pixels import decoded
from llamaaddon.errors import ContextFullError

PIXELS = noise(40, 24)
PNG = saved(PIXELS)
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def first_row(engine, *parts):
    rows = []
    engine.chat(asking(*parts, "?"), max_tokens=1, logits_processor=lambda _, row: rows.append(row.copy()))
    return rows[0]


def test_every_form_of_one_picture_is_the_same_picture(qwen, encoded, tmp_path):
    (path := tmp_path / "a b.png").write_bytes(PNG)
    turned = Image.Exif()
    turned[0x0112] = 6
    sideways = np.rot90(PIXELS)
    forms = [
        *(PIXELS, PNG, bytearray(PNG), path, Image.fromarray(PIXELS), Image.open(io.BytesIO(PNG))),
        {"type": "image", "image": path},
        {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}},
        {"type": "input_image", "image_url": URL.rstrip("=")},
        *(saved(PIXELS, kind, lossless=True) for kind in ("WEBP", "BMP", "TIFF")),
        *(saved(sideways, kind, exif=turned, lossless=True) for kind in ("PNG", "WEBP")),
        Image.open(io.BytesIO(saved(sideways, exif=turned))),
        np.dstack([PIXELS, np.full((24, 40), 255, np.uint8)]),
        saved(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"),
        np.asfortranarray(PIXELS),
    ]
    rows = [first_row(qwen, form) for form in forms]
    assert len(encoded) == 1 and np.ptp(rows, axis=0).max() < 0.02


def test_grey_palette_and_transparent_pictures_are_what_a_viewer_shows(qwen, encoded):
    ink = PIXELS[:, :, 0] > 128
    grey = np.where(ink, 60, 255).astype(np.uint8)
    palette = Image.fromarray(ink.astype(np.uint8)).convert("P")
    palette.putpalette([0, 0, 0, 60, 60, 60])
    clear = np.dstack([np.full_like(PIXELS, 60), ink * np.uint8(255)])
    forms = [np.dstack([grey] * 3), grey, grey[:, :, None], saved(grey), saved(grey * np.uint16(257))]
    forms += [saved(clear), saved(Image.fromarray(clear).convert("LA"))]
    forms += [saved(palette, kind, transparency=0) for kind in ("PNG", "GIF")]
    for form in forms:
        first_row(qwen, form)
    assert len(encoded) == 1


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_turned_jpeg_is_nearly_the_picture(qwen, mode):
    smooth = Image.fromarray(noise(5, 3)).resize((40, 24))
    turned = Image.Exif()
    turned[0x0112] = 6
    jpeg = saved(
        smooth.rotate(90, expand=True).convert(mode), "JPEG", quality=100, subsampling=0, exif=turned
    )
    clean, other = first_row(qwen, smooth), first_row(qwen, smooth.rotate(180))
    assert np.abs(first_row(qwen, jpeg) - clean).max() < np.abs(other - clean).max() / 5


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_each_orientation_is_turned_as_pillow_turns_it(kind):
    for orientation in range(10):
        tags = Image.Exif()
        tags[0x0112] = orientation
        file = saved(PIXELS, kind, exif=tags)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert np.array_equal(decoded(Given(file, "it")), expected)
        assert np.array_equal(expected, PIXELS) == (orientation in (0, 1, 9))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_odd_tags_do_not_spoil_a_picture():
    turned, text_for_a_number = (0x0112, 3, 1, b"\6\0\0\0"), (0x011A, 2, 4, b"abc\0")
    entries = b"".join(struct.pack("<HHI4s", *each) for each in (turned, text_for_a_number))
    tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert np.array_equal(decoded(Given(saved(np.rot90(PIXELS), exif=tags), "it")), PIXELS)
    assert np.array_equal(decoded(Given(saved(PIXELS, exif=b"Exif\0\0rubbish!"), "it")), PIXELS)


def test_deep_pictures_and_further_formats_are_the_picture():
    grey = PIXELS[:, :, 0]
    unsigned = saved((grey * np.uint32(0x01010101)).view(np.int32), "TIFF")
    signed, as_unsigned = (struct.pack("<HHII", 339, 3, 1, kind) for kind in (2, 1))
    files = [saved(grey * scale, "TIFF") for scale in (np.float32(1 / 255), np.float32(1), np.int32(257))]
    files += [saved(grey * np.int32(0x808080), "TIFF"), unsigned.replace(signed, as_unsigned)]
    files += [saved(grey / np.float32(3) - 40, "TIFF"), saved(grey, "AVIF", quality=100), saved(grey, "PPM")]
    files += [saved(grey, "MPO", quality=100, save_all=True, append_images=[Image.new("L", (8, 8))])]
    for number, file in enumerate(files):
        assert np.abs(np.asarray(decoded(Given(file, "it")), int) - grey[:, :, None]).max() <= 2, number


def test_a_tiffs_thumbnail_is_no_second_page():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO(), new=True) as pages:
        for pixels, kind in (PIXELS, 0), (PIXELS[::4, ::4], 1):
            Image.fromarray(pixels).save(pages, "TIFF", tiffinfo={254: kind})
            pages.newFrame()
    assert np.array_equal(decoded(Given(file.getvalue(), "it")), PIXELS)


def test_a_colour_profile_is_applied():
    usual = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = usual.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    for profile, expected in (usual, PIXELS), (swapped, PIXELS[:, :, ::-1]), (b"damaged", PIXELS):
        found = decoded(Given(saved(PIXELS, icc_profile=profile), "it"))
        assert np.abs(np.asarray(found, int) - expected).max() <= 2


def png_of_size(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


REFUSALS = {
    "image 0 of message 0 is damaged": PNG[:200],
    "is damaged, or is in no format": b"<html>",
    "no format that Pillow reads by itself": b"%!PS-Adobe-3.0 \n%%BoundingBox: 0 0 8 8\n%%EndComments\n",
    "several pages": saved(PIXELS, "TIFF", save_all=True, append_images=[Image.new("RGB", (4, 4))]),
    "or frames": saved(PIXELS, "GIF", save_all=True, append_images=[Image.new("RGB", (40, 24))]),
    "9000 x 9000 pixels, and must have from 1 to 67,108,864": png_of_size(9000, 9000),
    "too many pixels": png_of_size(60000, 60000),
    "0 x 3 pixels": np.zeros((3, 0), np.uint8),
    "uint8 with the shape": PIXELS / 255,
    "not a data: URL": {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
    "a file is given as a Path": {"type": "image", "image": "a.png"},
    "not a valid URL": {"type": "image_url", "image_url": "data:image/png;base64,???"},
    "must be a Path, bytes": {"type": "image"},
}


def test_bad_images_are_refused_by_name_and_the_engine_goes_on(qwen, tmp_path):
    (large := tmp_path / "large.png").touch()
    with large.open("wb") as file:
        file.truncate(65 << 20)
    for message, image in (REFUSALS | {"not a regular file": tmp_path, "limit of 64 MiB": large}).items():
        with pytest.raises(ValueError, match=message):
            qwen.chat(asking(image, "?"))
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        qwen.chat(asking(tmp_path / "absent.png"))
    with pytest.raises(ValueError, match="limit of 1,000 images"):
        qwen.chat(asking(*[PNG] * 1001))
    with pytest.raises(ContextFullError, match="image 1 of message 0 takes 2502 tokens, which image_tokens"):
        qwen.chat(asking(PNG, noise(400, 400)))
    assert (
        np.isfinite(first_row(qwen, noise(1, 1))).all() and np.isfinite(first_row(qwen, noise(900, 1))).all()
    )


def test_a_model_without_a_projector_and_a_missing_pillow_are_named(qwen, q8_path, monkeypatch):
    with SyncEngine(q8_path, context_size=64) as engine, pytest.raises(ValueError, match="reads only text"):
        engine.chat(asking(PNG))
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ValueError, match=r"pip install .*\[images\]"):
        qwen.chat(asking(PNG))


def test_text_that_spells_a_marker_stays_text(qwen):
    text = "<|vision_start|><|image_pad|><|vision_end|><__media__><image>0000"
    prompt = qwen.render(asking(text, PNG, text))
    user, spelled = [256, *b"user:"], [*text.encode()]
    assert prompt.tokens == [*user, *spelled, 258, *[-1] * 15, 260, *spelled, 257, 256, *b"ai:"]
    assert prompt.text == f"<start>user:{text}<image>{text}<end><start>ai:"


def test_a_template_that_knows_only_text_gets_the_image_in_its_place(models):
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    with SyncEngine(models["qwen2vl"], chat_template=template) as engine:
        assert engine.render(asking("a", PNG, "b")).tokens == [*b"[a", 258, *[-1] * 15, 260, *b"b]"]
    engine = SyncEngine(models["qwen2vl"], chat_template=template.replace("content", "content[:15]"))
    with engine, pytest.raises(ValueError, match="would drop image 0"):
        engine.render(asking("Look at ", PNG))


def test_image_tokens_is_a_true_cap(models):
    with SyncEngine(models["qwen2vl"], image_tokens=20) as engine:
        counts = [engine.render(asking(noise(*size))).tokens.count(-1) for size in ((300, 200), (400, 9))]
        assert all(10 <= count <= 20 for count in counts)
        assert np.isfinite(first_row(engine, noise(400, 9))).all()
    engine = SyncEngine(models["gemma3"], image_tokens=8)
    with engine, pytest.raises(ValueError, match="needs at least 16"):
        engine.render(asking(PNG))


@pytest.mark.parametrize(("cap", "least", "most"), [(None, 440, 512), (100, 85, 100), (5000, 440, 512)])
def test_gemma_4_gets_a_large_picture_shrunk_to_one_pass(tmp_path, cap, least, most):
    model = write_model(tmp_path / "m.gguf", "gemma3", ["<|image>", "<image|>"])
    projector = write_shallow_projector(tmp_path / "eyes.gguf", "gemma4v")
    with SyncEngine(model, projector=projector, image_tokens=cap, threads=1) as engine:
        assert least <= engine.render(asking(photo := noise(1920, 1080))).tokens.count(-1) <= most
        assert np.isfinite(first_row(engine, photo)).all()


def test_image_tokens_leaves_a_familys_own_bounds_alone(models, tmp_path):
    with SyncEngine(models["qwen2vl"], image_tokens=60_000) as engine:
        assert engine.render(asking(noise(1600, 1600))).tokens.count(-1) == 4096
    model = write_model(tmp_path / "m.gguf", "gemma3", ["<|image>", "<image|>"])
    engine = SyncEngine(
        model, projector=write_shallow_projector(tmp_path / "e.gguf", "gemma4v"), image_tokens=9
    )
    with engine, pytest.raises(ValueError, match=r"needs at least 7\d"):
        engine.render(asking(PNG))


def test_minicpm_v_is_told_the_number_of_each_picture(tmp_path):
    signs = ["<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"]
    model = write_model(tmp_path / "m.gguf", "gemma3", signs)
    with SyncEngine(model, projector=write_shallow_projector(tmp_path / "e.gguf", "minicpmv4_6")) as engine:
        tokens = engine.render([*asking(PNG, "and", PNG), *asking(noise(30, 30))]).tokens
        text = engine.model.detokenize([token for token in tokens if token >= 0], True)
    assert re.findall(r"<image_id>(\d)</image_id><image>", text) == ["0", "1", "2"]


def test_images_work_with_the_other_features(qwen, encoded):
    def weigh(heavy: bool) -> str:
        """Weighs it."""
        return "3 kg"

    messages, options = asking(PNG, "?"), {"max_tokens": 8, "seed": 1}
    assert "".join(qwen.chat(messages, stream=True, **options)) == qwen.chat(messages, **options).text
    assert qwen.chat(messages, schema={"type": "boolean"}, seed=1).value in (True, False)
    assert len(qwen.chat(messages, n=3, repeat_penalty=1.1, **options).candidates) == 3
    assert len(qwen.chat(messages, beams=2, max_tokens=4).candidates) == 2
    assert len(encoded) == 1
    chances = qwen.classify(messages, ["a", "b"])
    assert chances != pytest.approx(qwen.classify(asking(noise(40, 24, 1), "?"), ["a", "b"]), abs=1e-3)
    talk = qwen.run(messages, tools=[weigh], tool_choice="weigh", max_steps=2, max_tokens=99, seed=1)
    assert [message["content"] for message in talk.messages if message["role"] == "tool"] == ["3 kg"]
    assert len(encoded) == 3


def test_a_tool_may_return_a_picture(qwen, encoded):
    def look() -> Image.Image:
        """Takes a screenshot."""
        return Image.fromarray(PIXELS)

    talk = qwen.run("?", tools=[look], tool_choice="look", max_steps=2, max_tokens=99, seed=1)
    assert qwen.render(talk.messages[:3]).tokens.count(-1) == 15 and len(encoded) == 1


def test_the_oldest_pictures_are_dropped_unread(qwen, encoded):
    answer = {"role": "assistant", "content": "Noise."}
    messages = [each for seed in range(9) for each in (*asking(noise(200, 200, seed)), answer)][:-1]
    messages[:1] = asking(png_of_size(200, 200))  # a header, and too few pixels to decode
    result = qwen.chat(messages, overflow="drop_oldest", max_tokens=1)
    assert 0 < len(encoded) == 9 - len(result.dropped) // 2 <= 3


def test_the_disk_never_confuses_pictures(models, tmp_path):
    path, text = models["qwen2vl"], "A beginning that is long enough to be stored. " * 2
    with SyncEngine(path, threads=1) as engine:
        expected = [first_row(engine, text, image) for image in (PIXELS, PIXELS[::-1])]
    for image, row in zip((PIXELS, PIXELS[::-1]), expected, strict=True):
        with SyncEngine(path, threads=1, cache_dir=tmp_path) as engine:
            assert np.abs(first_row(engine, text, image) - row).max() < 0.02
    with SyncEngine(path, threads=1, cache_dir=tmp_path) as engine:
        first_row(engine, text, PIXELS)
        after_a_picture = first_row(engine, text, "No picture")
    with SyncEngine(path, threads=1, cache_dir=tmp_path) as engine:
        assert engine.chat(asking(text, "No picture?"), max_tokens=1).usage.cached_tokens > len(text)
        assert np.abs(first_row(engine, text, "No picture") - after_a_picture).max() < 0.02


def test_an_array_is_read_when_it_is_given_and_no_picture_outlives_its_request(qwen, monkeypatch):
    from llamaaddon.engine._loop.encoding import _Reading

    pictures, begin = [], _Reading.__init__
    monkeypatch.setattr(
        _Reading, "__init__", lambda self, it: pictures.append(weakref.ref(it)) or begin(self, it)
    )
    array = PIXELS.copy()
    stream = qwen.chat(asking(array, "?"), stream=True, max_tokens=1)
    array[:] = 0
    list(stream)
    del stream
    first_row(qwen, PIXELS)
    wait_until_idle(qwen)
    gc.collect()
    assert [picture() for picture in pictures] == [None]
