"""The same as `ebm train`."""

from ebm.cli.main import main

if __name__ == "__main__":
    main("train")
