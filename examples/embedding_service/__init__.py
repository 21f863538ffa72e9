"""Text embeddings over HTTP. Start it with `uvicorn examples.embedding_service.app:app`."""
