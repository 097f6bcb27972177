"""The least that answers photos with a portable file: python bare_onnxruntime.py FILE PHOTO ..."""

import os
import sys

import numpy as np
import onnxruntime
from PIL import Image

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = len(os.sched_getaffinity(0))
session = onnxruntime.InferenceSession(sys.argv[1], options)
for path in sys.argv[2:]:
    print(session.run(["prediction"], {"images": np.asarray(Image.open(path).convert("RGB"))[None]}))
