"""A model whose answers can be worked out by hand, and whose network can be held up."""

import io
import threading

import numpy as np
from PIL import Image

from rcd_runtime.images.decoding import load_image
from rcd_runtime.predict.base_model import BaseModel
from rcd_runtime.prediction import BatchPrediction

THRESHOLD = 50.0


class Brightness(BaseModel):
    """The score is the brightest channel of the first pixel, and the class is that channel."""

    def __init__(self, model_id="first", classes=("red", "green", "blue")):
        super().__init__(list(classes), model_id, THRESHOLD, np.linspace(45, 255, 2000))
        self.sizes, self.running, self.may_run = [], threading.Event(), threading.Event()
        self.may_run.set()

    def prepare(self, image):
        return np.asarray(load_image(image))[0, 0]

    def run(self, pixels):
        self.running.set()
        assert self.may_run.wait(20)
        self.sizes.append(len(pixels))
        logits = np.stack(pixels).astype(float)
        accepted = logits.max(1) >= THRESHOLD
        return BatchPrediction(np.where(accepted, logits.argmax(1), -1), logits.max(1), logits, None, 2 * accepted)


def png(red=0, green=0, blue=0, side=4):
    buffer = io.BytesIO()
    Image.new("RGB", (side, side), (red, green, blue)).save(buffer, "PNG")
    return buffer.getvalue()
