"""Fetch pages from a flaky server and count their words in SQLite: `python -m examples.crawl_and_index`."""
