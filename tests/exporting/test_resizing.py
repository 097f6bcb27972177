"""The resize in a graph and in NumPy, against the transforms that it stands for."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rcd_mm.features.batches import Preprocessing
from rcd_runtime.images.framing import Framing
from rcd_runtime.utils.errors import RCDError

onnxruntime = pytest.importorskip("onnxruntime")
ir = pytest.importorskip("onnx_ir")
resizing = pytest.importorskip("rcd_mm.exporting.resizing")

CROP, PACK, LOAD = dict(type="CenterCrop", crop_size=24), dict(type="PackOpenSetInputs"), dict(type="LoadPhoto")
PIPELINES = {
    "whole": [dict(LOAD, short_side=24, whole=True, decoding=2), CROP],
    "cropped": [dict(LOAD, short_side=27, decoding=2), CROP],
    "first release": [dict(LOAD, short_side=27), CROP],
    "two resizes": [dict(LOAD, short_side=30), dict(type="Resize", scale=24)],
    "pillow's edge": [LOAD, dict(type="ResizeEdge", scale=27, backend="pillow", interpolation="bicubic"), CROP],
    "opencv's edge": [LOAD, dict(type="ResizeEdge", scale=27), CROP],
    "opencv's cubic": [LOAD, dict(type="Resize", scale=(24, 24), interpolation="bicubic")],
}


@cache
def parts(name):
    framing = Framing.of(pipeline := [*PIPELINES[name], PACK], (24, 24))
    session = onnxruntime.InferenceSession(ir.to_proto(resizing.framing_graph(framing)).SerializeToString())
    return Preprocessing(pipeline), framing, session


@pytest.mark.parametrize("name", PIPELINES)
@settings(max_examples=25)
@given(height=st.integers(12, 300), width=st.integers(12, 300))
def test_a_photo_of_any_size_gets_the_pipelines_pixels(name, height, width):
    coarse = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)
    photo = np.asarray(Image.fromarray(coarse).resize((width, height)))
    preprocess, framing, session = parts(name)
    expected = preprocess({"img": photo})[..., ::-1].astype(float)
    shrunk = framing.shrunk(photo)
    assert np.abs(framing.pixels(photo) - expected).mean() < 0.5
    assert np.array_equal(framing.pixels(photo, in_opencv=True), expected)
    for image in (photo, shrunk):
        (pixels,) = session.run(None, {"images": image[None]})
        assert np.abs(pixels[0].transpose(1, 2, 0) - expected).mean() < 0.5


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([LOAD, dict(type="Resize", scale=24, interpolation="lanczos")], "no plain resize"),
        ([dict(LOAD, short_side=24), dict(type="Pad", size=(24, 24))], "no plain resize"),
        ([LOAD, CROP], "does not resize every photo"),
        ([dict(LOAD, short_side=20), CROP], "does not resize every photo"),
    ],
)
def test_other_pipelines_are_refused(steps, message):
    with pytest.raises(RCDError, match=message):
        Framing.of([*steps, PACK], (24, 24))
