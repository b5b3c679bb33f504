sources += files('compute.c', 'engine.c', 'fence.c', 'parking.c', 'runtime.c')
