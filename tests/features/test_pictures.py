import base64
import io
import shutil
import struct
import zlib

import numpy as np
import pandas as pd
import pydicom
import pytest
import support
import tensorflow as tf
from PIL import Image, ImageOps
from pydicom.pixels import apply_modality_lut, apply_windowing

import tfpipe
from tfpipe import UserError
from tfpipe.features import picture

WINDOWS = [
    {"level": -600, "width": 1500},
    {"level": 100, "width": 700},
    {"level": 40, "width": 400},
]


def convert(folder, source=None, on_error="fail", **options):
    features = {"x": {"kind": "image", "column": "path", **options}, "name": "string"}
    support.convert(folder, source or {"folder": "in"}, features, on_error=on_error)
    rows = support.loaded_rows(folder / "shards", features=["x", "name"])
    return {row["name"].decode(): row["x"] for row in rows}


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.mark.parametrize("store", ["original", "resized"])
def test_an_ordinary_folder_just_works(tmp_path, inbox, store):
    photo = support.photo(0, 40, 40)
    photo.save(inbox / "UPPER.JPG")
    photo.save(inbox / "png-inside.jpg", "PNG")
    photo.save(inbox / "a.webp", lossless=True)
    for name in ("L.jpg", "CMYK.jpg", "P.png", "RGBA.png", "LA.png", "1.png"):
        photo.convert(name.split(".")[0]).save(inbox / name)
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        photo.save(inbox / f"turned-{orientation}.jpg", exif=exif)
    expected = {
        p.name: ImageOps.exif_transpose(Image.open(p)).convert("RGB") for p in inbox.iterdir()
    }
    Image.fromarray(np.array(photo.convert("L"), np.uint16) * 257).save(inbox / "deep.png")
    expected["deep.png"] = photo.convert("L").convert("RGB")
    for stray in (".DS_Store", "Thumbs.db", "._UPPER.JPG", "notes.txt"):
        (inbox / stray).write_bytes(b"\0")

    found = convert(tmp_path, size=40, store=store)
    assert found.keys() == expected.keys()
    for name, pixels in found.items():
        error = np.abs(pixels.astype(int) - expected[name])
        assert error.mean() < 4 if store == "resized" else error.max() <= (name == "CMYK.jpg"), name


def test_shared_jpegs_are_stored_and_decoded_exactly(data, tmp_path):
    source = data / "clothing" / "validation"
    found = convert(tmp_path, {"folder": str(source)}, crop=256)
    paths = sorted(source.glob("*/*"))
    assert [row["x"][0] for row in support.stored_rows(tmp_path / "shards")] == [
        p.read_bytes() for p in paths
    ]
    for path in paths:
        pixels = np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        np.testing.assert_array_equal(
            found[path.name], tf.image.resize_with_crop_or_pad(pixels, 256, 256)
        )


@pytest.mark.parametrize("shape", [(61, 90, 3), (9, 200, 1), (1, 1, 3), (24, 7, 3)])
def test_resizing_gives_tensorflows_own_pixels(shape):
    pixels = np.random.default_rng(0).choice(np.uint8([0, 255, 255, 90]), shape)
    expected = tf.saturate_cast(tf.image.resize(pixels, (24, 32), antialias=True) + 0.5, tf.uint8)
    np.testing.assert_array_equal(picture._resize(pixels, (24, 32)), expected)


def test_mixed_sizes_are_resized_as_pillow_does(tmp_path, inbox):
    photos = {f"{n}.png": support.photo(n, *sides) for n, sides in enumerate([(200, 90), (9, 30)])}
    for name, photo in photos.items():
        photo.save(inbox / name)
    for name, pixels in convert(tmp_path, size=[32, 24]).items():
        np.testing.assert_allclose(
            pixels.astype(int), photos[name].resize((24, 32), Image.BILINEAR), atol=2
        )


def test_bad_pictures_are_named_at_conversion(tmp_path, inbox):
    for name in ("good.jpg", "cut.jpg", "cut.png", "vast.png", "program.eps"):
        support.photo(0, 200, 200).save(inbox / name)
    for path in inbox.glob("cut.*"):
        path.write_bytes(path.read_bytes()[:-700])
    png = bytearray((inbox / "vast.png").read_bytes())
    png[16:24] = struct.pack(">II", 11_000, 11_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (inbox / "vast.png").write_bytes(png)
    with pytest.raises(UserError, match="in/cut.jpg.*truncated"):
        convert(tmp_path)
    assert list(convert(tmp_path, on_error="skip")) == ["good.jpg"]
    assert "over the limit of 100,000,000" in (tmp_path / "shards" / "skipped.jsonl").read_text()


def test_a_changed_picture_is_noticed(tmp_path, inbox):
    for seed in range(2):
        support.photo(seed).save(inbox / "a.png")
        np.testing.assert_array_equal(
            convert(tmp_path, size=[40, 56])["a.png"], support.photo(seed)
        )


def test_augmentation_is_seeded_and_resumes(tmp_path):
    pixels = np.arange(6 * 6 * 3, dtype=np.uint8).reshape(6, 6, 3)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    support.convert(
        tmp_path,
        pd.DataFrame({"x": [content.getvalue()] * 60}),
        {"x": {"kind": "image", "crop": 5}},
    )

    def images(**options):
        augment = ["crop", "flip", "rotate", lambda image, seed: 255 - image]
        batches = tfpipe.load(
            tmp_path / "shards", batch_size=20, epochs=5, augment=augment, **options
        )
        return np.stack([batch["x"] for batch in batches])

    whole = images()
    crops = [255 - pixels[top:, left:][:5, :5] for top in range(2) for left in range(2)]
    possible = {
        np.rot90(c[:, ::side], n).tobytes() for c in crops for side in (1, -1) for n in range(4)
    }
    assert {image.tobytes() for batch in whole for image in batch} == possible
    np.testing.assert_array_equal(images(start_step=7, host_index=1, host_count=2), whole[7:, 10:])


def test_a_resized_crop_and_jitter_stay_in_their_ranges_and_resume(tmp_path):
    # Red tells a pixel's row, and green its column.
    pixels = np.stack([*np.mgrid[:200, :100] + 20, np.full((200, 100), 90)], -1).astype(np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    support.convert(
        tmp_path,
        pd.DataFrame({"x": [content.getvalue()] * 200}),
        {"x": {"kind": "image", "size": 50}},
    )

    def images(augment, **options):
        batches = tfpipe.load(
            tmp_path / "shards", batch_size=100, epochs=1, augment=augment, **options
        )
        return np.concatenate([batch["x"] for batch in batches]).astype(float)

    crops = images("resized_crop")
    height, width = (
        np.ptp(crops[..., n], axis=(1, 2)) / 0.98 / side for n, side in enumerate((200, 100))
    )
    assert 0.32 < (height * width).min() < 0.4 < 0.9 < (height * width).max() < 1.03
    assert 0.7 < (height / width).min() < 0.85 < 1.2 < (height / width).max() < 1.42
    assert len({tuple(crop[0, 0]) for crop in crops}) > 150

    plain, jittered = images(None)[0], images("color_jitter")
    grey = [0.299, 0.587, 0.114]
    brightness = (jittered @ grey).mean((1, 2)) / (plain @ grey).mean()
    contrast = (jittered @ grey).std((1, 2)) / (plain @ grey).std() / brightness
    for factors in (brightness, contrast):
        assert 0.68 < factors.min() < 0.75 < 1.2 < factors.max() < 1.32
    both = ["resized_crop", "color_jitter"]
    np.testing.assert_array_equal(images(both, start_step=1), images(both)[100:])


def test_rejected_pictures_are_never_read(tmp_path, inbox):
    for number in range(12):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (99, 99, 3), np.uint8)).save(
            inbox / f"{number}.png"
        )
    frame = pd.DataFrame({"x": [f"in/{n}.png" for n in range(12)], "y": [0, 0, 1] * 4})
    support.convert(tmp_path, frame, {"x": "image", "y": "label"})
    (shard,) = (tmp_path / "shards").glob("*.tfrecord")
    content = shard.read_bytes()
    for name in frame.x[frame.y == 0]:
        picture = (tmp_path / name).read_bytes()
        content = content.replace(picture, bytes(len(picture)))
    shard.write_bytes(content)
    (ids,) = support.row_ids(
        tfpipe.load(shard.parent, batch_size=12, balance=tfpipe.Balance("y", [0, 1]))
    )
    assert sorted(ids) == sorted([2, 5, 8, 11] * 3)


def pydicom_windows(path):
    dataset = pydicom.dcmread(path)
    units = apply_modality_lut(dataset.pixel_array, dataset)
    planes = []
    for window in WINDOWS:
        view = pydicom.Dataset()
        view.update(
            {"PhotometricInterpretation": "MONOCHROME2", "BitsStored": 8, "PixelRepresentation": 0}
        )
        view.WindowCenter, view.WindowWidth = window["level"], window["width"]
        planes.append(np.rint(apply_windowing(units, view)))
    return np.stack(planes, axis=-1)


def test_every_lossless_syntax_gives_the_same_windows(data, tmp_path, inbox):
    for path in [*data.glob("dicom_ct_syntaxes/CT*"), *data.glob("dicom_ct_series/*.dcm")]:
        shutil.copy(path, inbox)
    found = convert(tmp_path, kind="dicom", windows=WINDOWS, size=512, on_error="skip")
    lossy = ("4.50.dcm", "4.51.dcm", "4.53.dcm", "4.55.dcm", "4.81.dcm", "4.91.dcm")
    skipped = "".join(path.read_text() for path in tmp_path.glob("shards/skipped.jsonl"))
    for path in inbox.iterdir():
        if path.name not in found:
            assert path.name.endswith(lossy)
            assert (
                f"transfer syntax: {pydicom.dcmread(path).file_meta.TransferSyntaxUID.name}"
                in skipped
            )
            continue
        np.testing.assert_array_equal(found[path.name], pydicom_windows(path))
        if path.name.startswith("CTImage") and not path.name.endswith(lossy):
            np.testing.assert_array_equal(found[path.name], found["CTImage.dcm"])
    print(len(found), "decoded; refused:", skipped)


def test_signed_and_inverted_slices_keep_no_tags(tmp_path, inbox):
    pixels = np.linspace(-2000, 2000, 64).astype(np.int16).reshape(8, 8)
    rescale = {"RescaleSlope": 0.5, "RescaleIntercept": -100}
    support.write_dicom(inbox / "signed", pixels, **rescale)
    support.write_dicom(
        inbox / "inverted", pixels, PhotometricInterpretation="MONOCHROME1", **rescale
    )
    found = convert(tmp_path, kind="dicom", windows=WINDOWS, size=8)
    np.testing.assert_array_equal(found["signed"], pydicom_windows(inbox / "signed"))
    np.testing.assert_array_equal(found["inverted"], 255 - found["signed"])
    assert not any(
        b"Secret" in content for content in support.contents(tmp_path / "shards").values()
    )

    support.write_dicom(inbox / "volume", np.stack([pixels] * 3))
    with pytest.raises(UserError, match="in/volume.*has 3 frames"):
        convert(tmp_path, kind="dicom", windows=WINDOWS)


def test_other_formats_and_cells_are_stored_losslessly(tmp_path, inbox):
    photo = support.photo(0, 40, 40)
    for suffix in ("tif", "bmp", "ppm", "png"):
        photo.save(inbox / f"a.{suffix}")
    for pixels in convert(tmp_path, size=40).values():
        np.testing.assert_array_equal(pixels, photo)
    encoded = base64.b64encode((inbox / "a.png").read_bytes()).decode()
    for cells in (
        [encoded, f"data:image/png;base64,{encoded}"],
        [
            {"bytes": None, "path": "in/a.tif"},
            {"bytes": (inbox / "a.bmp").read_bytes(), "path": "x"},
        ],
    ):
        found = convert(tmp_path, [pd.DataFrame({"path": cells, "name": ["a", "b"]})], size=40)
        np.testing.assert_array_equal(list(found.values()), [photo] * 2)
    with pytest.raises(UserError, match="is a web address"):
        convert(tmp_path, [pd.DataFrame({"path": ["https://localhost/a.png"], "name": "a"})])
    photo.save(inbox / "stack.tif", save_all=True, append_images=[photo])
    with pytest.raises(UserError, match="has 2 pages"):
        convert(tmp_path)


@pytest.mark.parametrize("store", ["original", "resized"])
def test_a_shallow_16_bit_picture_keeps_its_contrast_or_is_named(tmp_path, inbox, store):
    grey = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(grey * 16).save(inbox / "bright.png")
    Image.fromarray(grey * 4).save(inbox / "dim.tif")
    with pytest.raises(UserError, match="uses only 12 bits"):
        convert(tmp_path, size=16, store=store)
    with pytest.raises(UserError, match="uses 12 bits, but the feature has `bits: 10`"):
        convert(tmp_path, size=16, store=store, bits=10)
    found = convert(tmp_path, size=16, store=store, bits=12)
    np.testing.assert_array_equal(found["bright.png"][..., 0], grey)
    np.testing.assert_array_equal(found["dim.tif"][..., 0], grey // 4)


def test_a_slice_without_windows_is_seen_through_its_own(tmp_path, inbox):
    pixels = np.arange(64, dtype=np.uint16).reshape(8, 8) * 10
    support.write_dicom(inbox / "window", pixels, WindowCenter=[200, 9], WindowWidth=[256, 9])
    support.write_dicom(inbox / "none", pixels)
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [640, 0, 16])
    table.add_new("LUTData", "US", list(range(63_900, -1, -100)))
    support.write_dicom(inbox / "table", pixels, VOILUTSequence=[table])
    old = pydicom.dcmread(inbox / "window")
    old.preamble, old.file_meta = None, pydicom.FileMetaDataset()
    old.save_as(inbox / "bare", implicit_vr=True)
    floats = pydicom.dcmread(inbox / "window")
    del floats.PixelData, floats.BitsStored, floats.HighBit, floats.PixelRepresentation
    floats.FloatPixelData, floats.BitsAllocated = pixels.astype("<f4").tobytes(), 32
    floats.save_as(inbox / "floats")

    found = {name: each[..., 0] for name, each in convert(tmp_path, kind="dicom", size=8).items()}
    for name in ("window", "bare", "floats"):
        np.testing.assert_array_equal(found[name], np.clip(pixels.astype(int) - 72, 0, 255))
    np.testing.assert_array_equal(found["none"], np.rint(pixels / 630 * 255))
    np.testing.assert_array_equal(found["table"], np.rint((639 - pixels) * 100.0 / 257))
