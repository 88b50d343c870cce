"""The largest inputs that are taken. Each is well above what users bring, so beyond it a header is likely damaged."""

# A slide's side: in pixels, and on the glass.
MOST_SIDE = 1_000_000
MOST_SIDE_MM = 250
# Pixels, or for an array values, that can only be decoded in one piece.
MOST_AT_ONCE = 1_000_000_000
MOST_MARKERS = 256
# In all the annotations of one file.
MOST_VERTICES = 1_000_000
# Of brackets in JSON.
MOST_NESTING = 64
MOST_SETTINGS_BYTES = 1_000_000
