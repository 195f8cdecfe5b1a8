"""Writing a run's transitions in another format."""

from __future__ import annotations

from pathlib import Path

from flambe_rl.data.transitions import Transitions


def export_transitions(transitions: Transitions, path: Path, overwrite: bool) -> None:
    """Write FILE.npz, or a Minari data set to a path with no suffix. An earlier export stays until this is complete."""
    path = path.expanduser()
    is_npz = path.suffix.lower() == ".npz"
    if path.suffix and not (is_npz or path.is_dir()):
        raise ValueError(
            f"cannot export to {path.suffix}; the supported formats are FILE.npz, and a Minari data set, "
            "for which the path is a directory with no suffix"
        )
    has_export = (path if is_npz else path / "data" / "metadata.json").exists()
    if has_export and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name, or pass --overwrite")
    if is_npz:
        transitions.save(path)
    else:
        transitions.save_minari(path, overwrite)
