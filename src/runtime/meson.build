sources += files('compute.c', 'doorbell.c', 'engine.c', 'fence.c', 'runtime.c')
