cli_sources += files('checkpoint.c', 'import.c', 'merge.c', 'show.c', 'terminal.c', 'verify.c')
