"""Reading H&E and multiplex images, resampling, finding tissue, and writing OME-TIFF."""
