"""Times a model that was built with no search beside the same one tuned."""

from studies.untuned import main

if __name__ == "__main__":
    main()
