"""Features that need a newer library than the package's own lower bound."""

from importlib import metadata

from packaging.version import Version


class LibraryVersionError(ImportError):
    """A feature was used, and the library that it needs is too old or is not installed."""


def require(library: str, version: str, feature: str) -> None:
    """Raise unless `library`, by its name on PyPI, is installed at `version` or later.

    It does not import the library. `feature` begins the message, as in "--flag needs ...".
    """
    try:
        installed = metadata.version(library)
    except metadata.PackageNotFoundError:
        found = "it is not installed"
    else:
        # Trainers often run a build from source, such as 5.2.0.dev0, which counts as 5.2.0.
        if Version(Version(installed).base_version) >= Version(version):
            return
        found = f"{installed} is installed"
    raise LibraryVersionError(
        f"{feature} needs {library} {version} or later, and {found}. "
        f"Run `pip install '{library}>={version}'`, or use an environment that allows it.",
        name=library,
    )
