"""Reading label files: the steps that all formats share, and one reader for each tool."""
