"""Times every schedule of a few layers, and counts the trials that reach 95% of the best speed."""

from studies.cpu_spaces import main

if __name__ == "__main__":
    main()
