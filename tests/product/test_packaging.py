"""Installed copies, run from outside the checkout through their real entry points."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from helpers import ROOT, rows
from processes import free_address

PACKAGE_FILES = ["pyproject.toml", "README.md", "LICENSE"]
PACKAGES = ["analysis", "cli", "client", "common", "server", "simulation"]


# Those that need an extra. Others import them only when they are used.
WITH_EXTRAS = (
    *("analysis.export.adapter", "analysis.export.onnx_format", "analysis.export.peft_format"),
    *("analysis.export.processors", "analysis.text_prediction", "common.models.transformer."),
    *("common.pretrained.loading", "common.pretrained.screening"),
    *("simulation.cluster.grid", "simulation.cluster.remote"),
)
EXTRAS = "datasets huggingface_hub matplotlib nibabel onnx onnxruntime peft ray transformers wandb"


def test_a_plain_install_can_import_all_that_needs_no_extra():
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("[!_]*.py"))
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files)
    lines = [f"import sys; sys.modules.update(dict.fromkeys({EXTRAS.split()}))"]
    lines += [f"import umbel.{name}" for name in names if not name.startswith(WITH_EXTRAS)]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], check=True)


def install(folder, how):
    """A new environment that borrows this one's dependencies, but has its own copy of Umbel."""
    source = folder / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("*.pyc"))
    for name in PACKAGE_FILES:
        shutil.copy(ROOT / name, source)
    venv.create(folder / "env", symlinks=True)
    (site,) = (folder / "env" / "lib").glob("python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "env" / "bin" / "python", "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if how == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", folder, source], check=True)
        (target,) = folder.glob("umbel-*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *step], check=True)
        target = f"git+{source.as_uri()}"
    subprocess.run([*pip, "install", *offline, "--ignore-installed", target], check=True)
    files = [path for package in PACKAGES for path in (source / package).rglob("*.*")]
    assert not [p for p in files if not (site / "umbel" / p.relative_to(source)).exists()]
    shutil.rmtree(source)
    return folder / "env" / "bin"


@pytest.mark.skipif(sys.platform == "win32", reason="the demo is a shell script")
@pytest.mark.parametrize(
    ("how", "command"),
    [("wheel", ["bash", ROOT / "examples" / "demo.sh"]), ("git", ["umbel", "simulate"])],
)
def test_an_installed_copy_runs_the_demo(tmp_path, how, command):
    programs = install(tmp_path, how)
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.defpath}",
        "UMBEL_DEMO_ADDRESS": free_address(),
    }
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert float(rows(tmp_path / "runs" / "demo-1" / "metrics.csv")[-1]["test_accuracy"]) >= 0.95
    assert (tmp_path / "runs" / "demo-1" / "report.html").exists()
