"""Images: decoding them, and finding them through folders and label lists."""
