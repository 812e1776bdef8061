import pytest

from tokentape.model.libraries import LibraryVersionError, require


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(version):
        folder = tmp_path / f"some_library-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: some-library\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("installed", ["5.9", "5.9.0", "5.10.1", "5.9.0.dev0", "5.9.0+cpu", "6"])
def test_a_feature_is_allowed_up_to_the_installed_version(install, installed):
    install(installed)
    require("some-library", "5.9", "--flag")
    with pytest.raises(LibraryVersionError):
        require("some-library", "6.0.1", "--flag")


def test_the_error_names_the_feature_the_library_and_both_versions(install):
    install("5.9.2")
    with pytest.raises(LibraryVersionError) as raised:
        require("some-library", "5.10", "--flag")
    assert "--flag needs some-library 5.10 or later, and 5.9.2 is installed" in str(raised.value)


def test_a_missing_library_is_an_import_error_that_says_so():
    with pytest.raises(ImportError, match=r"needs some-library 1\.0 or later, and it is not inst"):
        require("some-library", "1.0", "--flag")
