"""The versions of the libraries that read a run's files, like PDFs, which a resume must match."""

from steadygpt.data.card import DataCard


def libraries_of(card: DataCard) -> dict[str, str]:
    """Return the version of each library that has read a file, like a PDF, by its name."""
    versions: dict[str, str] = {}
    for source in card.sources:
        versions |= source.libraries
    return versions


def upgrades_since(card: DataCard, earlier: DataCard) -> str | None:
    """Return a message that blames upgraded libraries for a changed text, and says what to do.

    `earlier` is the card of the run that is resumed. Return None if each library that read its
    files, like a PDF reader, still has the same version.
    """
    new_versions = libraries_of(card)
    old_versions = libraries_of(earlier)
    changed = [
        name
        for name in old_versions
        if name in new_versions and new_versions[name] != old_versions[name]
    ]
    if not changed:
        return None
    installed = " or ".join(f"{name} {new_versions[name]}" for name in changed)
    pins = " ".join(f"{name}=={old_versions[name]}" for name in changed)
    return (
        f"Unless its files or settings have changed, {installed} reads them differently from "
        f"the version that the run began with. To go back to that, run: pip install {pins}"
    )
