cli_sources += files('json.c', 'tables.c', 'topo.c')
