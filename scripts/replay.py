"""Runs fusetune's search over a space whose times were recorded, beside random search."""

from studies.replay import main

if __name__ == "__main__":
    main()
