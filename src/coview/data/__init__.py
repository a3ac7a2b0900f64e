"""Multi-view data: row sources, blocks, metadata alignment, column summaries and splits."""
