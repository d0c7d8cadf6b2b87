"""Risk measures, their duals, and their regularizers under a noise law."""
