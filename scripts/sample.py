"""The same as `ebm sample`."""

from ebm.cli.main import main

if __name__ == "__main__":
    main("sample")
