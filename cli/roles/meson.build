cli_sources += files('roles.c')
