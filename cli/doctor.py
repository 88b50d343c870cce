"""mvs-doctor."""

import click

from multivstain.cli.common import Outcome, command


@command
@click.option("--model", default="demo", metavar="FILE|demo", help="The model to check and time.")
@click.option(
    "--fetch", is_flag=True, help="Only store the pretrained weights that training and FID need, for offline use."
)
@click.option("--encoder", multiple=True, metavar="NAME", help="With --fetch, this timm model instead of the default.")
def main(model: str, fetch: bool, encoder: tuple[str, ...]) -> Outcome:
    """Show versions and devices, check and time each back end, and say how to install what is missing."""
    if fetch or encoder:
        from multivstain.pretrained import fetch_weights

        stored = fetch_weights(encoder)
        return Outcome(stored, "\n".join(f"{name} is stored in {path}" for name, path in stored.items()))

    from multivstain.runtime.doctor import diagnose

    found = diagnose(model)
    lines = [f"{name:<20}{version}" for name, version in found.versions.items()]
    lines += ["", f"{found.system}, {found.cores} usable cores"]
    lines += [
        f"GPU {gpu.index}: {gpu.name}, {gpu.memory_bytes / 2**30:.0f} GB, CUDA up to {found.driver_cuda}"
        for gpu in found.gpus
    ]
    lines.append("")
    for check in found.checks:
        if check.problem:
            lines += [f"{check.backend:<10}unavailable: {check.problem}", f"{'':<10}{check.fix}"]
        else:
            lines.append(f"{check.backend:<10}reproduces the reference, {check.mpx_per_s:,.0f} Mpx/s")
    lines += [f"\n{problem}" for problem in found.problems]
    return Outcome(found, "\n".join(lines), failed=all(check.problem for check in found.checks))
