"""Finding near-duplicates, outliers and label errors among training vectors."""
