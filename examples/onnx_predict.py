"""Usage: python onnx_predict.py MODEL.onnx PHOTO. It needs onnxruntime, NumPy and Pillow, and nothing of rcd_mm."""

import json
import sys

import numpy as np
import onnxruntime
from PIL import ExifTags, Image

# The `Image.Transpose` that undoes each EXIF orientation. `ImageOps.exif_transpose` fails on some cameras' tags.
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}

session = onnxruntime.InferenceSession(sys.argv[1])
meta = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
photo = Image.open(sys.argv[2])
loader = meta["pipeline"][0]
if side := loader.get("short_side"):
    photo.draft("RGB", (side, side))  # The model, too, decodes a large JPEG at a reduced size.
turn = TURNS.get(photo.getexif().get(ExifTags.Base.Orientation))
photo = (photo if turn is None else photo.transpose(turn)).convert("RGB")
if side:  # The file would do this itself, but Pillow needs far less memory for a large photo.
    size = [round(length * side / min(photo.size)) for length in photo.size]
    photo = photo.resize([side, side] if loader.get("whole") else size, Image.Resampling.BICUBIC)
label, score = session.run(["prediction", "score"], {"images": np.asarray(photo)[None]})
print(meta["classes"][label[0]] if label[0] >= 0 else "unknown", score[0])
