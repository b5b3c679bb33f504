cli_sources += files('plan.c')
