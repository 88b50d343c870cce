"""Many slides: joining them, pooling them by patient, and comparing groups."""
