"""Drawing any part of a slide, for the reports and the viewer alike."""
