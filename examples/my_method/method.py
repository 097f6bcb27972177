"""A cosine classifier. Its parts are in cosine.py."""

method = dict(name="cosine", title="Cosine head", source="An example", fidelity="ours")

model = dict(type="OpenSetClassifier", head=dict(type="CosineHead", scale=16.0), score="above_usual")
