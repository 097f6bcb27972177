# The plan planted_border on scikit-learn's digits, which need no download.
_base_ = ["planted_border.py"]

configs = ["rcd/digits"]
data = {"digits with borders": {}}
options = {f"{part}_dataloader.dataset.planted_border": 0.95 for part in ("train", "test")}
