"""The test suite. A package, so that tests can share helpers from `tests.support`."""
