"""From pairs and slides to batches."""
