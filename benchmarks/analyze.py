"""How long `mvs-analyze` takes on a million given cells and 10 markers, as a table and as GeoJSON."""

import tempfile
from pathlib import Path

import click
import numpy as np
from evaluate import timed
from tumours import SPACING_UM, Tumour

from multivstain.slides.synthetic import generate_section, write_slide


@click.command(help=__doc__)
@click.option("--cells", default=1_000_000)
def main(cells: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        side_um = round(cells**0.5) * SPACING_UM
        tumour = Tumour.generate(side_um, side_um / 4, (50, 600, 200))
        write_slide(he := folder / "he.tiff", generate_section(2048, 2048).rgb, size=(4 * side_um,) * 2)
        stain = tumour.write_stain(folder / "stain.ome.tif", he, trained=generate_section(2048, 2048, seed=1).rgb)
        np.savetxt(folder / "cells.csv", tumour.centres, "%.2f", ",", header="x_um,y_um", comments="")
        for out, given in (("a", folder / "cells.csv"), ("b", folder / "a/cells.geojson")):
            taken = timed("mvs-analyze", stain, "--he", he, "--nuclei", given, "-o", folder / out)
            click.echo(f"{len(tumour.centres):,} cells from {given.name}: {taken} (targets: 120 s and 3 GB)")


if __name__ == "__main__":
    main()
