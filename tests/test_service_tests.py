from importlib import import_module
from pathlib import Path


def test_the_tests_of_services_still_find_what_they_import():
    """`make test` leaves them out, so a helper that moved would go unnoticed."""
    names = [path.stem for path in Path(__file__).with_name("services").glob("test_*.py")]
    assert names and all(import_module(f"tests.services.{name}") for name in names)
