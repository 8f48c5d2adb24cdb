"""`python -m flexiq_mp`."""

from flexiq_mp.cli import main

if __name__ == "__main__":
    main()
