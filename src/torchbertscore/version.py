"""The package's version, which the build and every signature read."""

__version__ = "0.3.0"
