"""From text to a checked spec, and the binding of its parameters. Nothing here derives."""
