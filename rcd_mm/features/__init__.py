"""From photos to a `FeatureTable`: running a model over samples, the feature cache and the stored features."""
