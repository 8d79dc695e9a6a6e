"""``python -m shardbook``, which is also how torchrun starts the command line."""

from shardbook.cli.main import main

if __name__ == "__main__":
    main()
