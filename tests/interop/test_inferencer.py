import numpy as np
import pytest
from PIL import Image

from rcd_mm import OpenSetInferencer, RCDError


@pytest.fixture(scope="module")
def inferencer(model):
    return OpenSetInferencer(model.folder)


@pytest.mark.parametrize("batch_size", [1, 8, 100])
def test_a_folder_gets_the_answers_of_predict(batch_size, inferencer, model, photos):
    results = inferencer(str(photos / "test"), batch_size=batch_size)
    assert sorted(result["path"] for result in results) == sorted(map(str, photos.glob("test/*/*.png")))
    answers = model.predict(result["path"] for result in results)
    assert {answer.known for answer in answers} == {True, False}
    for result, answer in zip(results, answers, strict=True):
        assert result["pred_class"] == (answer.prediction or "unknown")
        assert result["pred_label"] == (model.classes.index(answer.prediction) if answer.known else -1)
        assert (result["known"], result["closest"]) == (answer.known, answer.closest)
        assert result["known_score"] == pytest.approx(answer.score, abs=1e-4)
        assert result["threshold"] == answer.threshold
        assert result["pred_score"] == result["pred_scores"][model.classes.index(answer.closest)]


def test_arrays_are_bgr(inferencer, photos):
    path = photos / "test" / "red" / "0.png"
    rgb = np.array(Image.open(path))
    from_file, from_bgr, from_pil, from_rgb = inferencer([path, rgb[..., ::-1], Image.open(path), rgb])
    assert from_bgr["known_score"] == from_file["known_score"] == from_pil["known_score"]
    assert (from_bgr["closest"], from_rgb["closest"]) == ("red", "blue")
    assert inferencer(rgb[..., ::-1])[0]["known_score"] == from_file["known_score"]


def test_data_samples_keep_the_rejection(inferencer, model, photos):
    samples = inferencer(photos / "test", return_datasamples=True, batch_size=16)
    answers = model.predict(sample.img_path for sample in samples)
    assert [sample.pred_label.item() == -1 for sample in samples] == [not answer.known for answer in answers]
    assert [model.classes[sample.closest_label] for sample in samples] == [answer.closest for answer in answers]


def test_show_dir_draws_every_image_with_its_answer(inferencer, model, photos, tmp_path, captions):
    answers = model.predict(sorted(photos.glob("test/*/*.png")))
    known, rejected = (next(answer for answer in answers if answer.known == wanted) for wanted in (True, False))
    red_in_bgr = np.full((40, 40, 3), (0, 0, 255), np.uint8)
    first, *_ = inferencer([known.path, rejected.path, red_in_bgr], show_dir=tmp_path / "a" / "b", resize=200)
    assert captions[:2] == [
        f"Prediction: {first['pred_label']}, {first['pred_score']:.2f} ({known.prediction})",
        "Prediction: -1 (unknown)",
    ]
    (drawn,) = (tmp_path / "a" / "b").glob("2*.png")
    assert Image.open(drawn).getpixel((190, 190)) == (255, 0, 0)


def test_drawings_are_named_after_their_files_and_none_overwrites_another(inferencer, photos, tmp_path):
    red, blue = photos / "test" / "red", photos / "test" / "blue"
    inferencer([red / "3.png", red / "5.png"], show_dir=tmp_path / "distinct")
    inferencer([red / "3.png", blue / "3.png"], show_dir=tmp_path / "alike")
    written = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*.png"))
    assert written == ["alike/0_3.png", "alike/1_3.png", "distinct/3.png", "distinct/5.png"]


def test_bad_input_is_named(inferencer, photos, tmp_path):
    (tmp_path / "broken.jpg").write_text("not a photo")
    with pytest.raises(RCDError, match=r"broken\.jpg"):
        inferencer(tmp_path)
    with pytest.raises(RCDError, match="batch size"):
        inferencer(photos / "test", batch_size=0)
