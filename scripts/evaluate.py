"""The same as `ebm evaluate`."""

from ebm.cli.main import main

if __name__ == "__main__":
    main("evaluate")
