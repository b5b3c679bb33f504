cli_sources += files('command.c', 'launch.c', 'output.c', 'tree.c')
