"""How many processor cores this process may use."""

import cv2


def usable_cores() -> int:
    """OpenCV's count honours both the process's affinity and a container's limit."""
    return cv2.getNumberOfCPUs()
