"""`python -m nhl_lightning`."""

from nhl_lightning.cli import main

if __name__ == "__main__":
    main()
