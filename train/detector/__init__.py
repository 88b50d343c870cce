"""`mvs-train-nuclei`: making the network that finds and outlines nuclei."""
