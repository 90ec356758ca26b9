"""Real texts with labels: the descriptions of Debian's packages, and their sections."""

import subprocess
import sys
import zlib
from collections import Counter
from email.parser import HeaderParser

SECTIONS = 12
#: Containers often leave out the long descriptions, which come as a translation.
_ENGLISH = ["-o", "Acquire::Languages=en"]


def read_packages(whole: bool) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The training rows and the test rows of the largest sections, as (description, section).

    A description is its first line or, with `whole`, all of it. Packages of one source have similar
    descriptions, so they are all on the same side.
    """
    packages = _paragraphs(["apt-cache", "dumpavail"])
    long_texts = _long_descriptions() if whole else {}
    largest = dict(Counter(each["Section"] for each in packages).most_common(SECTIONS))
    sides = ([], [])
    for package in sorted(packages, key=lambda each: zlib.crc32(each["Package"].encode())):
        source = package.get("Source", package["Package"]).split()[0]
        is_test = zlib.crc32(f"side {source}".encode()) % 3 == 0
        if whole:
            text = long_texts.get(package["Description-md5"])
        else:
            text = package["Description"].splitlines()[0]
        if text and package["Section"] in largest:
            sides[is_test].append((text, package["Section"]))
    return sides


def _long_descriptions() -> dict[str, str]:
    """Each by its checksum."""
    query = ["--format", "$(FILENAME)", "Created-By: Translations"]
    files = _output(["apt-get", "indextargets", *_ENGLISH, *query]).split()
    if not files:
        sys.exit(f"The long descriptions are missing. Run: apt-get {' '.join(_ENGLISH)} update")
    translations = _paragraphs(["/usr/lib/apt/apt-helper", "cat-file", *files])
    return {
        each["Description-md5"]: " ".join(each["Description-en"].replace("\n .", "").split())
        for each in translations
    }


def _paragraphs(command: list[str]) -> list:
    return [HeaderParser().parsestr(each) for each in _output(command).strip().split("\n\n")]


def _output(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
