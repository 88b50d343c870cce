"""The manual's commands and Python run as they are written, on small generated files of the names that they use."""

import importlib.metadata
import inspect
import logging
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from dask_jobqueue import SLURMCluster
from pin4 import amounts_of, photographed
from support import annotation, box, truth_of, write_geojson, write_protein

import multivstain
from multivstain.slides.multiplex import write_png
from multivstain.slides.synthetic import generate_section, write_slide

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = {each.name: each for each in importlib.metadata.entry_points(group="console_scripts") if "mvs-" in each.name}
QUICKLY = {
    "mvs-train": "--method regression --steps 2 --width 4 --batch 2 --crop 256",
    "mvs-eval": "--no-fid",
    "mvs-view": "--no-browser",
}
# These need a GPU, a cluster or large weights. Their options are checked, and other tests run them on stand-ins.
ONLY_PARSED = [
    *("--tensorrt", "--scheduler", "sbatch", "torchrun"),
    *("--fetch", "--backbone", "--teacher", "--from", ".pt2", "mvs-train-nuclei"),
]


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def cases(language, wanted):
    found = [(page, block) for page in PAGES for block in blocks_in(page, language) if wanted in block]
    return pytest.mark.parametrize("block", [block for _, block in found], ids=[page.stem for page, _ in found])


def write_pairs(folder):
    """Eight patients, whose raw files are already aligned. Two folds test on different ones."""
    for name in ("he", "imc", "data/fold-1", "data/fold-2"):
        (folder / name).mkdir(parents=True)
    for index in range(8):
        section = generate_section(512, 512, seed=index)
        values = np.random.default_rng(index).poisson(30 * truth_of(section) + 0.2).astype(np.float32)
        write_png(folder / f"{index}.png", section.rgb)
        write_protein(folder / f"{index}.ome.tif", values, ["DNA", "CK"])
        np.save(folder / f"he/p{index}_1.npy", section.rgb)
        np.save(folder / f"imc/p{index}_1.npy", np.dstack([*values, values[0]]))
    splits = ["test", "valid", *["train"] * 6]
    for name in ("pairs.csv", "data/pairs.csv", "data/fold-1/pairs.csv", "data/fold-2/pairs.csv"):
        up = "../" * name.count("/")
        own = splits[::-1] if "fold-2" in name else splits
        lines = [f"{up}{index}.png,{up}{index}.ome.tif,{index},{split}" for index, split in enumerate(own)]
        (folder / name).write_text("\n".join(["he,protein,patient,split", *lines]))
    (folder / "raw.csv").write_text(
        "he,imc,patient,hint\n" + "".join(f"{i}.png,{i}.ome.tif,{i},aligned\n" for i in range(8))
    )
    (folder / "panel.csv").write_text("channel,name\nDNA,DNA\nCK,CK\n")
    (folder / "split.csv").write_text("train,valid,test\np0_1,p1_1,p2_1\np3_1,,\n")


def write_cohort(folder):
    lines = ["stain,he,response"]
    for index in range(2):
        write_slide(folder / f"{index}.svs", generate_section(600, 600, seed=index).rgb)
        multivstain.stain(folder / f"{index}.svs", "demo", folder / f"stain-{index}.ome.tif")
        lines.append(f"stain-{index}.ome.tif,{index}.svs,{['yes', 'no'][index]}")
    (folder / "cohort.csv").write_text("\n".join(lines))
    multivstain.analyze_cohort(folder / "cohort.csv", folder / "cohort")


def write_foreign_model(path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> theirs (float[1,3,H,W] x) => (float[1,2,H,W] y)'
        "<float[2,3,1,1] w = {-0.3, -0.3, 0, 0.2, -0.5, 0}> { y = Conv(x, w) }"
    )
    onnx.save(model, path)


@pytest.fixture(scope="module")
def files(tmp_path_factory, model, checkpoint_path, data):
    folder = tmp_path_factory.mktemp("docs")
    write_pairs(folder)
    write_slide(folder / "slide.svs", generate_section(900, 700).rgb)
    multivstain.stain(folder / "slide.svs", "demo", folder / "slide.ome.tif")
    write_png(folder / "real.png", photographed(amounts_of(np.eye(12, dtype=int) + 1, np.eye(12, dtype=bool), 0.5), 0))
    copies = {
        model.path: ["model.onnx", "fold-1.onnx", "fold-2.onnx"],
        checkpoint_path: ["run/best.pt"],
        folder / "slide.svs": ["slides/a.svs"],
        folder / "real.png": ["virtual.png", "real/a.png", "virtual/a.png", "serial/a.png"],
        next(data.glob("histoplexer-layout/*.pt")): ["histoplexer/checkpoint.pt"],
        data / "histoplexer-layout/config.json": ["histoplexer/config.json"],
    }
    for source, names in copies.items():
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
    write_foreign_model(folder / "theirs.onnx")
    write_geojson(folder / "tumour.geojson", annotation(box(0, 0, 500, 500), kind="Tumor"))
    classes = enumerate(["Epithelium", "Lymphoid", "Stroma"])
    regions = (annotation(box(300 * index, 0, 300 * (index + 1), 700), kind=kind) for index, kind in classes)
    write_geojson(folder / "regions.geojson", *regions)
    for name, page in {"gates": "analysis", "card": "models", "settings": "training", "expect": "evaluation"}.items():
        (folder / f"{name}.toml").write_text(blocks_in(ROOT / f"docs/{page}.md", "toml")[-1])
    (folder / "slides.csv").write_text("slide\nslides/a.svs\n")
    write_cohort(folder)
    multivstain.analyze(folder / "slide.ome.tif", folder / "slide.svs", folder / "analysis")
    return folder


@pytest.fixture
def sandbox(files, tmp_path, monkeypatch):
    """A command sets up logging and signals for its whole process."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setattr(logging.getLogger("multivstain"), "handlers", [])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    # The viewer waits for Ctrl-C.
    monkeypatch.setattr("multivstain.cli.view.time", MagicMock(**{"sleep.side_effect": KeyboardInterrupt}))


def without_outputs(names):
    for path in map(Path, names):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@cases("sh", "mvs-")
def test_commands(sandbox, block):
    without_outputs(re.findall(r" -o ([\w./-]+)", block))
    joined = re.sub(r"\S+/mvs-summary", "SUMMARY", block.replace("\\\n", ""))
    for line in re.findall(r"mvs-[a-z-]+(?: [^\"\n]*)?", joined):
        name, *arguments = shlex.split(line.replace("SUMMARY", "stains/mvs-summary"), comments=True)
        command = COMMANDS[name].load()
        if any(word in block for word in ONLY_PARSED):
            assert command.make_context(name, arguments).params
            continue
        if "--list" in arguments:
            shutil.rmtree("imc")
            shutil.copytree(
                ".", "imc", ignore=lambda _, names: [name for name in names if not re.match(r"\d.ome", name)]
            )
        result = CliRunner().invoke(command, [*arguments, *QUICKLY.get(name, "").split()], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if "--list" in arguments:
            # "Then fill in the two tables."
            Path("lists/acquisitions.csv").write_text(re.sub(r"(\d\.)", r"../\1", Path("raw.csv").read_text()))
            shutil.copy("panel.csv", "lists/channels.csv")


@cases("python", "multivstain")
def test_python(sandbox, block, monkeypatch):
    without_outputs(re.findall(r'out="(.+?)"', block))
    monkeypatch.setitem(sys.modules, "napari", MagicMock())
    if "SLURMCluster" in block:
        check_without_slurm(block, monkeypatch)
    else:
        exec(block, {"rgb": generate_section(300, 200).rgb})


def check_without_slurm(block, monkeypatch):
    """No job is submitted, so no worker would come. The example's own call therefore stains in this process."""
    scripts = []
    schedulers = []
    stain_cohort = multivstain.stain_cohort

    def stain_here(*arguments, **options):
        bound = inspect.signature(stain_cohort).bind(*arguments, **options)
        schedulers.append(bound.arguments["scheduler"])
        del options["scheduler"]
        return stain_cohort(*arguments, **options)

    monkeypatch.setattr(SLURMCluster, "scale", lambda self, jobs: scripts.append(self.job_script()))
    monkeypatch.setattr(multivstain, "stain_cohort", stain_here)
    on_loopback = {"host": "127.0.0.1", "dashboard_address": None}
    variables = {}
    exec(block.replace("SLURMCluster(", f"SLURMCluster(scheduler_options={on_loopback},"), variables)
    assert all(part in scripts[0] for part in ("--gpus=1", "--cpus-per-task=16", "--nthreads 1"))
    assert schedulers[0].startswith("tcp://127.0.0.1:")
    assert [result.state for result in variables["results"]] == ["stained"]


def test_the_steps_for_miphei_vit_work_on_a_network_of_its_shape(sandbox):
    page = ROOT / "docs/models.md"
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 1), torch.nn.Tanh())
    exec(blocks_in(page, "python")[0], {"torch": torch, "network": network})
    Path("miphei.toml").write_text(blocks_in(page, "toml")[0])
    result = CliRunner().invoke(COMMANDS["mvs-export"].load(), "miphei.pt2 --card miphei.toml -o miphei.onnx")
    assert result.exit_code == 0, result.output
    assert multivstain.load_model("miphei.onnx").output_mpp(0.5) == pytest.approx(1)


def test_the_training_settings_are_valid(sandbox):
    arguments = "pairs.csv -o new --config settings.toml --acp-weight 0 --steps 2 --width 4 --batch 2 --crop 256"
    result = CliRunner().invoke(COMMANDS["mvs-train"].load(), arguments)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (file, anchor)
