cli_sources += files('findings.c', 'process.c', 'status.c', 'tally.c', 'text.c')
