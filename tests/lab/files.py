from pathlib import Path


def program_text(test_file, name):
    """The text of a program that is kept in programs/, beside the test."""
    return (Path(test_file).with_name("programs") / name).read_text()
