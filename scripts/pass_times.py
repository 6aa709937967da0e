"""Times the fusion passes on graphs of 1,000 and of 10,000 operators."""

from studies.pass_times import main

if __name__ == "__main__":
    main()
