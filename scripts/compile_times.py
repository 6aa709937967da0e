"""Times what a builder does for random GPU candidates: emit, lower, NVRTC and link."""

from studies.compile_times import main

if __name__ == "__main__":
    main()
