"""CaffeOnSpark's caption tools: `DFConversions`, `Vocab` and `show_captions`."""
