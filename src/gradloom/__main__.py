"""`python -m gradloom`."""

from gradloom.cli import main

if __name__ == "__main__":
    main()
