"""Answers to questions, streamed over HTTP. docs/serving.md says how to start it."""
