"""One run: its loop, engine, checkpoints, metrics, tracking and inference."""
