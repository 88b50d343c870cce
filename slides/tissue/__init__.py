"""What each place on a slide is: tissue, glass, unscanned, or an artefact."""
