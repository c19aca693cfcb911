"""The command line, the pages and the reports. Its public surface is the `lanework` command."""

__all__: list[str] = []
