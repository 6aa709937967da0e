"""Times the host's work for a warm call of a GPU module, on a driver that does nothing."""

from studies.gpu_call import main

if __name__ == "__main__":
    main()
