configs = ["tiny.py"]
methods = ["plain", "rcd"]
