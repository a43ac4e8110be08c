"""The same as `ebm score`."""

from ebm.cli.main import main

if __name__ == "__main__":
    main("score")
