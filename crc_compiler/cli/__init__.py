"""The `crc` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from crc_compiler.cli.app import main

__all__ = ["main"]
