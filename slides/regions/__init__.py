"""Areas that users draw, and the JSON that they come in."""
