"""Finds a model on this machine, so that the Hugging Face Hub is asked only for what is missing.

Otherwise each load asks the Hub whether its files are current, which takes minutes on a node without internet.
"""

from pathlib import Path

from czsl_bench.errors import UserError


def cached_file(repository: str, file: str) -> Path | None:
    """Returns the path of a file in the Hugging Face cache, or None if it is not there."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, file)
    except ValueError:  # it is not a repository's name
        return None
    return Path(found) if isinstance(found, str) else None


def saved_folder(family: str, name: str) -> Path | None:
    """Returns the folder that `name` stands for, or None if it may be the name of a model on the Hub."""
    folder = Path(name)
    written_as_path = folder.is_absolute() or name.startswith((".", "~")) or len(folder.parts) > 2
    if not (written_as_path or folder.exists()):
        return None
    if not (folder / "config.json").is_file():
        raise UserError(
            f"Cannot load {family}:{name}: there is no file {folder / 'config.json'}. "
            "Give the folder that holds the model's config.json and its weights."
        )
    return folder
