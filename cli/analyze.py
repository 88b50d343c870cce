"""mvs-analyze."""

from pathlib import Path
from typing import Any

import click

from multivstain import MvsError
from multivstain.cli.common import Outcome, command, names, one_of, overwrite_option

_DIFFERENCE = "  {cell_type}, {compartment}: {group} has {ratio:.2f} times the density of {reference} (q {q:.2g})."


@command
@click.argument("stain", metavar="STAIN.ome.tif|TABLE.csv", type=Path)
@click.option("--he", type=Path, metavar="SLIDE", help="The slide that the stain was made from.")
@click.option("-o", "--out", type=Path, default="analysis", help="The folder for cells.csv, report.html and the rest.")
@click.option(
    "--annotations", type=Path, metavar="FILE.geojson", help="Areas classed Tumor or Ignore, and named regions."
)
@click.option(
    "--nuclei",
    type=Path,
    help="Your own cells: GeoJSON, a detector's JSON, a table, a label image, or a file from mvs-train-nuclei.",
)
@click.option("--gates", type=Path, metavar="FILE.toml", help="Your own thresholds, cell types or phenotype settings.")
@click.option("--model", metavar="FILE|demo", help="The stain's model, if mvs-eval has stored figures in it since.")
@click.option(
    "--composite", type=names, multiple=True, metavar="A,B,C", help="A panel of the report: red, green, blue."
)
@click.option(
    "--frame", type=one_of("he", "stain"), help="Whose pixels all GeoJSON is in: the H&E's, if that is plain."
)
@click.option("--by", metavar="COLUMN", help="Compare a cohort's patients, in the groups that this column makes.")
@click.option(
    "--backend", type=one_of("auto", "cpu", "cuda", "tensorrt", "torch"), default="auto", help="For the detector."
)
@overwrite_option
def main(stain: Path, he: Path | None, out: Path, **options: Any) -> Outcome:
    """Find the cells, their types and the immune phenotype of a STAIN, and write a report. For research, not diagnosis.

    A TABLE with the columns stain and he, and perhaps patient, annotations and nuclei, is analysed as a cohort.
    """
    from multivstain.tables import TABLE_SUFFIXES

    if stain.suffix.lower() in TABLE_SUFFIXES:
        has_own_cells = options["nuclei"] and options["nuclei"].suffix.lower() != ".onnx"
        if he or options["annotations"] or has_own_cells:
            raise MvsError("A cohort's slides, annotations and nuclei are columns of its table.\nLeave out the option.")
        return _of_cohort(stain, out, options)
    if options.pop("by"):
        raise MvsError("--by compares the patients of a cohort.\nGive a table of stains, or leave it out.")
    if he is None:
        raise MvsError(f"Nuclei are found on the H&E.\nPass the slide that {stain} was made from with --he.")
    return _of_slide(stain, he, out, options)


def _of_slide(stain: Path, he: Path, out: Path, options: dict[str, Any]) -> Outcome:
    from multivstain.analysis.slide.analyzing import analyze

    result = analyze(stain, he, out, **options, progress=True)
    whole_slide = result.regions[0]
    lines = [*result.notes, _in_words(whole_slide), str(whole_slide["reason"])]
    lines.append(f"Wrote {out / 'cells.csv'} and {out / 'report.html'}.")
    return Outcome(result, "\n".join(lines))


def _of_cohort(table: Path, out: Path, options: dict[str, Any]) -> Outcome:
    from multivstain.analysis.cohort.analyzing import analyze_cohort
    from multivstain.analysis.cohort.comparing import LEVEL

    cohort = analyze_cohort(table, out, **options, progress=True)
    lines = [f"{name}: {_in_words(result.regions[0])}" for name, result in cohort.slides.items()]
    lines += [f"Warning: {warning}" for warning in cohort.warnings]
    if cohort.comparisons:
        sure = [line for line in cohort.comparisons if float(line["q"] or 0) < LEVEL]
        lines.append(f"{len(sure)} of {len(cohort.comparisons)} comparisons show a difference{':' if sure else '.'}")
        lines += [_DIFFERENCE.format_map(line) for line in sure]
    if cohort.kept:
        lines.append(f"Kept {cohort.table} and the other joint files as they were, since a slide in them failed.")
    else:
        lines.append(f"Wrote {out / 'report.html'}, with the tables beside it.")
    return Outcome(cohort, "\n".join(lines), problems=list(cohort.failed.values()))


def _in_words(line: dict[str, Any]) -> str:
    from multivstain.analysis.slide.areas import COMPARTMENTS
    from multivstain.analysis.slide.regions import density_in_words

    known = {name: density_in_words(line, name) for name in COMPARTMENTS}
    densities = ", ".join(f"{name} {text}" for name, text in known.items() if text)
    return f"{line['cells']:,} cells. T cells per mm²: {densities or 'unknown'}. Phenotype: {line['phenotype']}."
