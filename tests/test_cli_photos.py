"""Photos and label files, as people save them."""

import numpy as np
import pytest
from PIL import Image

import dynfuse as df
from dynfuse.ir.program import Port
from dynfuse.photos import NORMALISATIONS, labels_for, photo_as_input, read_labels

GREY = (np.arange(24).reshape(4, 6) * 10).astype(np.uint8)
PIXELS = np.dstack([GREY, 255 - GREY, GREY // 2])
RAW = Port("x", (1, 4, 6, 3), "uint8")


def saved(picture, path, **options):
    picture.save(path, **options)
    return path


def test_every_way_of_saving_gives_the_same_pixels(tmp_path):
    colour, grey, turned = Image.fromarray(PIXELS), Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    indexed = Image.fromarray(GREY // 10)
    indexed.putpalette(PIXELS.tobytes())
    for path in (
        saved(colour, tmp_path / "UPPER.PNG"),
        saved(colour.convert("RGBA"), tmp_path / "alpha.png"),
        saved(indexed, tmp_path / "palette.gif"),
        saved(colour.convert("CMYK"), tmp_path / "print.tiff"),
        saved(colour.rotate(90, expand=True), tmp_path / "phone.png", exif=turned),
        saved(colour, tmp_path / "really-a-png.jpg", format="PNG"),
    ):
        np.testing.assert_array_equal(photo_as_input(path, RAW)[0], PIXELS, err_msg=path.name)
    for picture in (grey, grey.convert("LA"), Image.fromarray(GREY.astype(np.uint16) * 257)):
        np.testing.assert_array_equal(photo_as_input(saved(picture, tmp_path / "g.png"), RAW)[0], np.dstack([GREY] * 3))
    assert (photo_as_input(saved(Image.new("RGBA", (6, 4)), tmp_path / "clear.png"), RAW) == 255).all()


def test_layouts_and_scalings(tmp_path):
    path = saved(Image.fromarray(PIXELS), tmp_path / "p.png")
    imagenet = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for port, options, expected in (
        (Port("x", ("N", 3, "H", "W"), "float32"), {}, imagenet.transpose(2, 0, 1)[None]),
        (Port("x", (2, 4, 6, 3), "float32"), {}, [PIXELS / 127.5 - 1] * 2),
        (Port("x", (4, "W", 3), "int32"), {"bgr": True}, PIXELS[..., ::-1]),
        (Port("x", (1, 4, 6, 3), "int8", df.Quant(0.1)), {}, [PIXELS.astype(int) - 128]),
        (Port("x", (1, 4, 4, 3), "uint8"), {"crop": True}, [PIXELS[:, 1:5]]),
        (Port("x", (1, 4, 6), "uint8"), {}, [np.asarray(Image.fromarray(PIXELS).convert("L"))]),
        (
            Port("x", (1, 4, 6, 3), "int8", df.Quant(0.5, -3)),
            {"normalisation": NORMALISATIONS["none"]},
            [np.minimum(PIXELS * 2.0 - 3, 127)],
        ),
    ):
        array = photo_as_input(path, port, **options)
        assert (array.dtype, array.shape) == (port.dtype, np.shape(expected))
        np.testing.assert_allclose(array, expected, atol=1e-6)


def test_bad_photos_are_named(tmp_path):
    whole = saved(Image.fromarray(PIXELS).resize((300, 300)), tmp_path / "whole.jpg")
    for contents in (b"", b"text", whole.read_bytes()[:1500]):
        (tmp_path / "bad.jpg").write_bytes(contents)
        with pytest.raises(df.Error, match=r"bad\.jpg: "):
            photo_as_input(tmp_path / "bad.jpg", RAW)
    with pytest.raises(df.Error, match="not a picture's"):
        photo_as_input(whole, Port("x", (1, 16000), "float32"))


@pytest.mark.parametrize(
    "text", ["cat\ncafé, bar", "\ufeffcat\r\ncafé, bar\r\n", "cat\rcafé, bar\r", "\n cat \ncafé, bar\t\n\n\n"]
)
def test_label_files(text, tmp_path):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt") == ["cat", "café, bar"]


def test_labels_may_be_utf16_but_not_an_unmarked_encoding(tmp_path):
    (tmp_path / "labels.txt").write_text("cat\r\ncafé\r\n", encoding="utf-16")
    assert read_labels(tmp_path / "labels.txt") == ["cat", "café"]
    (tmp_path / "labels.txt").write_text("café\n", encoding="latin-1")
    with pytest.raises(df.Error, match="save the labels as UTF-8"):
        read_labels(tmp_path / "labels.txt")


def test_only_a_background_line_may_be_extra_or_missing():
    names = [f"class {n}" for n in range(1000)]
    assert labels_for(["background", *names], 1000) == names
    assert labels_for(names, 1001) == ["background", *names]
    with pytest.raises(df.Error, match="1001 lines, but the model has 1000 classes"):
        labels_for([*names, "one more"], 1000)
